#include "binding.h"

#include <sys/prctl.h>
#include <unistd.h>

bool hold_region(PyObject *region, Py_buffer *buffer, size_t bytes, bool writable) {
    if (PyObject_GetBuffer(region, buffer, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0)
        return false;
    if ((size_t)buffer->len >= bytes && (uintptr_t)buffer->buf % LINE == 0) return true;
    PyBuffer_Release(buffer);
    PyErr_Format(PyExc_ValueError, "the region must be aligned and hold %zu bytes", bytes);
    return false;
}

bool check_header(const Py_buffer *buffer, uint32_t magic) {
    const struct header *header = buffer->buf;
    if (header->magic == magic && header->version == LAYOUT_VERSION) return true;
    PyErr_Format(PyExc_ValueError,
                 "the region has magic %x and layout version %u, not %x and %u; "
                 "if meshd was upgraded, restart the daemon",
                 header->magic, header->version, magic, LAYOUT_VERSION);
    return false;
}

int as_geometry(PyObject *tuple, void *out) {
    struct geometry *g = out;
    if (!PyArg_Parse(tuple, "(IIII)", &g->size, &g->slot_bytes, &g->channel_bytes, &g->relayed))
        return false;
    bool sound = g->size >= 1 && g->size <= MAX_RANKS && g->slot_bytes > 0 &&
                 g->slot_bytes % LINE == 0 && g->channel_bytes >= 4096 &&
                 (g->channel_bytes & (g->channel_bytes - 1)) == 0;
    if (!sound) PyErr_SetString(PyExc_ValueError, "no group can have that geometry");
    return sound;
}

bool hold_pages(PyObject *list, PyObject *doors, struct geometry geometry, struct held_pages *held) {
    if (PyList_Size(list) != (Py_ssize_t)geometry.size) {
        PyErr_SetString(PyExc_ValueError, "need a list with a page for each rank");
        return false;
    }
    for (uint32_t rank = 0; rank < geometry.size; rank++) {
        PyObject *page = PyList_GetItem(list, rank);
        if (!hold_region(page, &held->buffers[rank], page_span_bytes(geometry), false)) return false;
        held->count++;
    }
    return hold_region(doors, &held->doors, geometry.size * sizeof(struct door), true);
}

bool attach_member(struct member *member, PyObject *pages, PyObject *doors, struct held_pages *held) {
    if (!hold_pages(pages, doors, member->geometry, held)) return false;
    if (member->rank >= held->count || held->buffers[member->rank].readonly) {
        PyErr_SetString(PyExc_ValueError, "a member needs a writable page of its own");
        return false;
    }
    for (uint32_t rank = 0; rank < held->count; rank++) {
        if (!check_header(&held->buffers[rank], PAGE_MAGIC)) return false;
        member->pages[rank] = held->buffers[rank].buf;
    }
    member->doors = held->doors.buf;
    member->round = atomic_load(&lane_of(own_page(member), member->rank)->counter);
    member->core = -1;
    member_note_core(member);
    /* Under Yama, only those whom we name may borrow from us: our owner and its descendants. */
    if (!member->geometry.relayed) prctl(PR_SET_PTRACER, (unsigned long)getppid(), 0L, 0L, 0L);
    return true;
}

void release_pages(struct held_pages *held) {
    while (held->count) PyBuffer_Release(&held->buffers[--held->count]);
    PyBuffer_Release(&held->doors);
}

PyObject *tuple_of(const uint64_t *numbers, size_t count) {
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromUnsignedLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, (Py_ssize_t)i, number) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static void let_go(void *listener) {
    PyThreadState **thread = listener;
    if (!*thread) *thread = PyEval_SaveThread();
}

void lend_gil(struct patience *patience, PyThreadState **thread) {
    patience->settle_in = let_go;
    patience->listener = thread;
}

void regain_gil(struct patience *patience, PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
    patience->settle_in = NULL;
}

bool check_arity(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "need %zd arguments", wanted);
    return given == wanted;
}

bool as_u32(PyObject *object, uint32_t *out) {
    long long value = PyLong_AsLongLong(object);
    if (value == -1 && PyErr_Occurred()) return false;
    if (value < 0 || value > UINT32_MAX) {
        PyErr_Format(PyExc_OverflowError, "%lld does not fit 32 unsigned bits", value);
        return false;
    }
    *out = (uint32_t)value;
    return true;
}

void free_object(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    PyObject_Free(object);
    Py_DECREF(type);
}
