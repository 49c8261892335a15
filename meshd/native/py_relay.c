#include "binding.h"
#include "relay.h"
#include "round.h"

typedef struct {
    PyObject_HEAD
    struct relay relay;
    bool running, spans_hosts;
    struct held_pages held;
} Relay;

static bool format_pages(Relay *self, uint64_t round) {
    for (uint32_t rank = 0; rank < self->held.count; rank++)
        self->spans_hosts |= !self->held.buffers[rank].buf;
    for (uint32_t rank = 0; rank < self->held.count; rank++) {
        if (self->held.buffers[rank].readonly) {
            PyErr_SetString(PyExc_ValueError, "the relay needs writable pages");
            return false;
        }
        self->relay.pages[rank] = self->held.buffers[rank].buf;
        self->relay.delivered[rank] = round;
        if (!self->relay.pages[rank]) continue;
        page_format(self->relay.pages[rank], self->relay.geometry, round);
        /* Whoever drives us by hand waits on `wake_fd`, among sockets, and never lingers. */
        atomic_store(&self->relay.pages[rank]->relay_asleep, self->spans_hosts);
    }
    return true;
}

static PyObject *relay_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Relay *self = (Relay *)PyType_GenericAlloc(type, 0);
    PyObject *pages;
    uint32_t slot_bytes;
    unsigned long long round;
    if (!self || !PyArg_ParseTuple(args, "OIKi", &pages, &slot_bytes, &round, &self->relay.wake_fd) ||
        !hold_pages(pages, slot_bytes, &self->held, &self->relay.geometry) ||
        !format_pages(self, round)) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    return (PyObject *)self;
}

static void stop_thread(Relay *self) {
    if (self->running) relay_stop(&self->relay);
    self->running = false;
}

static void relay_dealloc(Relay *self) {
    stop_thread(self);
    release_pages(&self->held);
    free_object(self);
}

static PyObject *py_start(Relay *self, PyObject *unused) {
    if (self->spans_hosts) return PyErr_Format(PyExc_ValueError, "the thread needs every page");
    if (!self->running && (errno = relay_start(&self->relay)))
        return PyErr_SetFromErrno(PyExc_OSError);
    self->running = true;
    Py_RETURN_NONE;
}

static PyObject *py_close(Relay *self, PyObject *unused) {
    stop_thread(self);
    /* In a direct link a member sleeps on another's page, so all must be closed before any rings. */
    for (uint32_t rank = 0; rank < self->held.count; rank++)
        if (self->relay.pages[rank]) atomic_store(&self->relay.pages[rank]->closed, 1);
    for (uint32_t rank = 0; rank < self->held.count; rank++)
        if (self->relay.pages[rank]) page_wake(self->relay.pages[rank], self->relay.geometry);
    Py_RETURN_NONE;
}

static bool as_rank(Relay *self, PyObject *number, uint32_t *rank) {
    if (!as_u32(number, rank)) return false;
    if (*rank >= self->held.count) PyErr_SetString(PyExc_IndexError, "no such rank");
    return *rank < self->held.count;
}

static bool as_local_rank(Relay *self, PyObject *number, uint32_t *rank) {
    if (!as_rank(self, number, rank)) return false;
    if (!self->relay.pages[*rank]) PyErr_SetString(PyExc_IndexError, "that rank is on another host");
    return self->relay.pages[*rank];
}

static PyObject *py_released(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_local_rank(self, number, &rank)) return NULL;
    struct lane *lane = lane_of(self->relay.pages[rank], self->relay.geometry, rank);
    return PyLong_FromUnsignedLongLong(atomic_load(&lane->counter));
}

static PyObject *py_slept_s(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_local_rank(self, number, &rank)) return NULL;
    return PyFloat_FromDouble((double)atomic_load(&self->relay.pages[rank]->slept_ns) / 1e9);
}

static PyObject *py_due(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_local_rank(self, number, &rank)) return NULL;
    return PyBool_FromLong(relay_due(&self->relay, rank));
}

static PyObject *py_copy(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_local_rank(self, number, &rank)) return NULL;
    return PyLong_FromSize_t(relay_copy(&self->relay, rank));
}

static PyObject *py_next_slot(Relay *self, PyObject *number) {
    uint32_t rank;
    size_t bytes;
    if (!as_local_rank(self, number, &rank)) return NULL;
    const struct slot *slot = relay_next_slot(&self->relay, rank, &bytes);
    return PyBytes_FromStringAndSize((const char *)slot, (Py_ssize_t)bytes);
}

static PyObject *py_put(Relay *self, PyObject *args) {
    PyObject *number;
    Py_buffer slot;
    uint32_t rank;
    if (!PyArg_ParseTuple(args, "Oy*", &number, &slot)) return NULL;
    bool known = as_rank(self, number, &rank);
    bool put = known && relay_put(&self->relay, rank, slot.buf, (size_t)slot.len);
    PyBuffer_Release(&slot);
    return known ? PyBool_FromLong(put) : NULL;
}

static PyObject *py_forward(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_rank(self, number, &rank)) return NULL;
    relay_forward(&self->relay, rank);
    Py_RETURN_NONE;
}

static PyMethodDef relay_methods[] = {
    METHOD("start", py_start, METH_NOARGS),  METHOD("close", py_close, METH_NOARGS),
    METHOD("released", py_released, METH_O), METHOD("due", py_due, METH_O),
    METHOD("copy", py_copy, METH_O),         METHOD("forward", py_forward, METH_O),
    METHOD("slept_s", py_slept_s, METH_O),   METHOD("next_slot", py_next_slot, METH_O),
    METHOD("put", py_put, METH_VARARGS),     {0},
};

static PyType_Slot relay_slots[] = {
    {Py_tp_new, relay_new}, {Py_tp_dealloc, relay_dealloc}, {Py_tp_methods, relay_methods}, {0}};

PyType_Spec relay_spec = {"meshd.native.Relay", sizeof(Relay), 0, Py_TPFLAGS_DEFAULT, relay_slots};
