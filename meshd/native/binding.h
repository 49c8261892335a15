/* What the Python bindings (py_*.c) share. Their documentation is in _core.pyi. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <string.h>

#include "member.h"
#include "ring.h"

extern PyType_Spec publisher_spec, node_spec, exchange_spec, relay_spec, compiled_spec;
extern PyType_Spec endpoint_spec, memory_spec, curve_spec;
extern PyMethodDef system_functions[], memory_functions[], process_functions[], stack_functions[];

/* From now on a crash shows the frames that lie in this program.c, and so does `meshd stacks`. */
#define LIBRARY_PATH_BYTES 48
void watch_program(void *library, int fd, const char *path);

#define MAX_EVEN_POINTS 1024 /* of a metric */
#define MAX_HISTORY_POINTS 2048

/* On a sum, a minimum or a maximum: gather the slots, and leave the folding to the caller. */
#define UNFOLDED 0x100u
#define STAMP_ONLY 0x200u /* on the same: only check that all ranks make this call */
#define UNFIT (-1)        /* no outcome: the call cannot take these arrays, or this tag */

PyObject *py_sum_of_rows(PyObject *module, PyObject *args);

/* The buffers behind a group's pages. Holding them keeps the pages mapped. */
struct held_pages {
    Py_buffer buffers[MAX_RANKS], doors;
    uint32_t count;
};

/* Each of these returns false with an exception set. */
bool hold_region(PyObject *region, Py_buffer *, size_t bytes, bool writable);
bool check_header(const Py_buffer *, uint32_t magic);
bool hold_pages(PyObject *list, PyObject *doors, struct geometry, struct held_pages *);
/* With its geometry, rank and descriptors set. */
bool attach_member(struct member *, PyObject *pages, PyObject *doors, struct held_pages *);
bool check_arity(Py_ssize_t given, Py_ssize_t wanted);
bool as_u32(PyObject *, uint32_t *);
int as_geometry(PyObject *, void *geometry); /* a converter for PyArg_ParseTuple */

/* These return NULL with an exception set. */
struct node *node_of(PyObject *node);
PyObject *tuple_of(const uint64_t *numbers, size_t count);

static inline uint64_t as_u64(PyObject *number) { return PyLong_AsUnsignedLongLongMask(number); }

/* LONG_MIN, with no exception, unless it is a plain int below 2^31. */
static inline long as_small_number(PyObject *object) {
    int overflows = 1;
    long value = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflows) : 0;
    return overflows || value > INT32_MAX ? LONG_MIN : value;
}

/* In py_wire.c. */
PyObject *connect_member(struct member *, PyObject *args);
void disconnect_member(struct member *);
PyObject *note_line_ready(struct member *, PyObject *rank);

void release_pages(struct held_pages *);
void free_object(void *);

/* Taking the GIL back would add a tenth to a call, so a wait lets go of it only after its spin. */
void lend_gil(struct patience *, PyThreadState **);
void regain_gil(struct patience *, PyThreadState *);

/* Runs `call`, again after each signal whose handler returns. Leaves INTERRUPTED in `outcome` only
 * with an exception set. */
#define WAIT(outcome, patience, call) \
    do {                              \
        PyThreadState *thread = NULL; \
        lend_gil(patience, &thread);  \
        (outcome) = (call);           \
        regain_gil(patience, thread); \
    } while ((outcome) == INTERRUPTED && PyErr_CheckSignals() == 0)

#define METHOD(name, function, flags) {name, (PyCFunction)(void (*)(void))(function), flags, NULL}
