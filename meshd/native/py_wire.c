/* What an Exchange and an Endpoint share: giving their member a wire. */
#include <stdlib.h>

#include "binding.h"
#include "wire.h"

void disconnect_member(struct member *member) {
    for (uint32_t rank = 0; member->wire && rank < MAX_RANKS; rank++) free(member->wire->lines[rank]);
    free(member->wire);
    member->wire = NULL;
}

static bool add_line(struct member *member, uint32_t rank, PyObject *given) {
    struct line *line = member->wire->lines[rank] = calloc(1, sizeof *line);
    if (!line) return PyErr_NoMemory() != NULL;
    unsigned long long stream[4];
    int is_open, carries_slots;
    if (!PyArg_ParseTuple(given, "ppii(KKKK)", &is_open, &carries_slots, &line->fd,
                          &member->wire->page_fds[rank], stream, stream + 1, stream + 2, stream + 3))
        return false;
    line->is_open = is_open;
    line->carries_slots = carries_slots;
    line->sent_round = member->round;
    line->stream = (struct stream){(void *)(uintptr_t)stream[0],
                                   (int (*)(void *, void *, int))(uintptr_t)stream[1],
                                   (int (*)(void *, const void *, int))(uintptr_t)stream[2],
                                   (int (*)(const void *))(uintptr_t)stream[3]};
    if (is_open) wire_watch(member->wire, rank);
    return true;
}

PyObject *connect_member(struct member *member, PyObject *args) {
    PyObject *hosts, *lines;
    disconnect_member(member);
    struct wire *wire = member->wire = calloc(1, sizeof *wire);
    if (!wire) return PyErr_NoMemory();
    bool is_sound = PyArg_ParseTuple(args, "iiOO", &wire->poll_fd, &wire->knock_fd, &hosts, &lines);
    for (uint32_t rank = 0; is_sound && rank < member->geometry.size; rank++) {
        PyObject *host = PyList_GetItem(hosts, rank), *line = host ? PyList_GetItem(lines, rank) : NULL;
        is_sound = line && as_u32(host, &wire->hosts[rank]) && (line == Py_None || add_line(member, rank, line));
    }
    if (!is_sound) disconnect_member(member);
    return is_sound ? Py_NewRef(Py_None) : NULL;
}

PyObject *note_line_ready(struct member *member, PyObject *number) {
    uint32_t rank;
    if (!as_u32(number, &rank)) return NULL;
    if (rank >= member->geometry.size || !line_to(member, rank))
        return PyErr_Format(PyExc_IndexError, "no such line");
    wire_note_ready(member->wire, rank);
    Py_RETURN_NONE;
}
