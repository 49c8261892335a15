/* What the Python bindings (py_*.c) share. Their documentation is in _core.pyi. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <string.h>

#include "wait.h"

extern PyType_Spec publisher_spec, node_spec, exchange_spec, relay_spec, compiled_spec;
extern PyMethodDef system_functions[];

/* On a sum, a minimum or a maximum: gather the slots, and leave the folding to the caller. */
#define UNFOLDED 0x100u
#define UNFIT (-1) /* no outcome: the collective cannot take these arrays */

/* An Exchange, for callers in C. */
struct call {
    uint16_t operation, root, dtype;
    uint64_t step;
    const void *in;
    void *out;
    size_t count;
};
bool is_exchange(PyObject *);
enum outcome exchange_call(PyObject *exchange, const struct call *); /* NULL goes on with the last */

/* The buffers behind a group's pages. Holding them keeps the pages mapped. */
struct held_pages {
    Py_buffer buffers[MAX_RANKS];
    uint32_t count;
};

/* Each of these returns false with an exception set. */
bool hold_region(PyObject *region, Py_buffer *, size_t bytes, bool writable);
bool check_header(const Py_buffer *, uint32_t magic);
bool hold_pages(PyObject *list, uint32_t slot_bytes, struct held_pages *, struct geometry *);
bool check_arity(Py_ssize_t given, Py_ssize_t wanted);
bool as_u32(PyObject *, uint32_t *);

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
