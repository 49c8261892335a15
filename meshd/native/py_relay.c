#include "binding.h"

#include <stdlib.h>

#include "member.h"
#include "relay.h"

typedef struct {
    PyObject_HEAD
    struct relay relay;
    bool running;
    struct held_pages held;
} Relay;

static bool format_pages(Relay *self, PyObject *page_fds, uint64_t round) {
    size_t size = self->relay.geometry.size;
    if (!(self->relay.carried = calloc(size * size, sizeof(struct carried))))
        return PyErr_NoMemory() != NULL;
    self->relay.doors = self->held.doors.buf;
    for (uint32_t rank = 0; rank < self->held.count; rank++) {
        if (self->held.buffers[rank].readonly) {
            PyErr_SetString(PyExc_ValueError, "the relay needs writable pages");
            return false;
        }
        self->relay.pages[rank] = self->held.buffers[rank].buf;
        self->relay.delivered[rank] = round;
        PyObject *fd = PyList_GetItem(page_fds, rank);
        if (!fd || !PyArg_Parse(fd, "i", &self->relay.page_fds[rank])) return false;
        page_format(self->relay.pages[rank], self->relay.geometry, round);
    }
    return true;
}

static PyObject *relay_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Relay *self = (Relay *)PyType_GenericAlloc(type, 0);
    PyObject *pages, *page_fds, *doors;
    unsigned long long round;
    if (!self ||
        !PyArg_ParseTuple(args, "OOOO&Kii", &pages, &page_fds, &doors, as_geometry,
                          &self->relay.geometry, &round, &self->relay.wake_fd, &self->relay.knock_fd) ||
        !hold_pages(pages, doors, self->relay.geometry, &self->held) ||
        !format_pages(self, page_fds, round)) {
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
    free(self->relay.carried);
    release_pages(&self->held);
    free_object(self);
}

static PyObject *py_start(Relay *self, PyObject *unused) {
    if (!self->running && (errno = relay_start(&self->relay)))
        return PyErr_SetFromErrno(PyExc_OSError);
    self->running = true;
    Py_RETURN_NONE;
}

static PyObject *py_close(Relay *self, PyObject *unused) {
    stop_thread(self);
    for (uint32_t rank = 0; rank < self->held.count; rank++) {
        self->relay.page_fds[rank] = -1; /* their owner is about to close them */
        atomic_store(&self->relay.pages[rank]->closed, 1);
        bell_ring(&self->relay.doors[rank].bell, 1);
    }
    Py_RETURN_NONE;
}

static bool as_rank(Relay *self, PyObject *number, uint32_t *rank) {
    if (!as_u32(number, rank)) return false;
    if (*rank >= self->held.count) PyErr_SetString(PyExc_IndexError, "no such rank");
    return *rank < self->held.count;
}

static PyObject *py_released(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_rank(self, number, &rank)) return NULL;
    struct lane *lane = lane_of(self->relay.pages[rank], rank);
    return PyLong_FromUnsignedLongLong(atomic_load(&lane->counter));
}

static PyObject *py_slept_s(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_rank(self, number, &rank)) return NULL;
    struct page *page = self->relay.pages[rank];
    uint64_t slept_ns = atomic_load(&page->slept_ns);
    int64_t since_ns = atomic_load(&page->asleep_since_ns), now = now_ns();
    return Py_BuildValue("dd", (double)slept_ns / 1e9,
                         since_ns > 0 && since_ns < now ? (double)(now - since_ns) / 1e9 : 0.0);
}

static PyObject *py_due(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_rank(self, number, &rank)) return NULL;
    return PyBool_FromLong(relay_due(&self->relay, rank));
}

static PyObject *py_copy(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_rank(self, number, &rank)) return NULL;
    return PyLong_FromSize_t(relay_copy(&self->relay, rank));
}

static PyObject *py_forward(Relay *self, PyObject *number) {
    uint32_t rank;
    if (!as_rank(self, number, &rank)) return NULL;
    relay_forward(&self->relay, rank);
    Py_RETURN_NONE;
}

/* Channels. */

static bool as_pair(Relay *self, PyObject *const *args, uint32_t *source, uint32_t *target) {
    return as_rank(self, args[0], source) && as_rank(self, args[1], target);
}

static PyObject *py_flows_due(Relay *self, PyObject *number) {
    uint32_t source;
    uint64_t targets[MAX_RANKS];
    size_t count = 0;
    if (!as_rank(self, number, &source)) return NULL;
    if (relay_has_traffic(&self->relay, source))
        for (uint32_t target = 0; target < self->held.count; target++)
            if (relay_flow_due(&self->relay, source, target)) targets[count++] = target;
    return tuple_of(targets, count);
}

static PyObject *py_copy_flow(Relay *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t source, target;
    if (!check_arity(count, 2) || !as_pair(self, args, &source, &target)) return NULL;
    return PyLong_FromSize_t(relay_flow_copy(&self->relay, source, target));
}

static PyObject *py_forward_flow(Relay *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t source, target;
    if (!check_arity(count, 2) || !as_pair(self, args, &source, &target)) return NULL;
    relay_flow_forward(&self->relay, source, target);
    Py_RETURN_NONE;
}

static PyObject *py_flow_counters(Relay *self, PyObject *number) {
    uint32_t rank;
    uint64_t sent[MAX_RANKS], taken[MAX_RANKS];
    if (!as_rank(self, number, &rank)) return NULL;
    for (uint32_t other = 0; other < self->held.count; other++) {
        struct flow *flow = &lane_of(self->relay.pages[rank], other)->ours;
        sent[other] = atomic_load(&flow->sent);
        taken[other] = atomic_load(&flow->taken);
    }
    return Py_BuildValue("NN", tuple_of(sent, self->held.count), tuple_of(taken, self->held.count));
}

static PyObject *py_open_channels(Relay *self, PyObject *unused) {
    if ((errno = atomic_load(&self->relay.refusal))) return PyErr_SetFromErrno(PyExc_OSError);
    long count = 0;
    for (uint32_t rank = 0; rank < self->held.count; rank++)
        for (uint32_t other = 0; other < self->held.count; other++) {
            struct lane *lane = lane_of(self->relay.pages[rank], other);
            count += (atomic_load(&lane->ours.sent) > 0) + (atomic_load(&lane->theirs.sent) > 0);
        }
    return PyLong_FromLong(count);
}

static PyMethodDef relay_methods[] = {
    METHOD("start", py_start, METH_NOARGS),  METHOD("close", py_close, METH_NOARGS),
    METHOD("released", py_released, METH_O), METHOD("due", py_due, METH_O),
    METHOD("copy", py_copy, METH_O),         METHOD("forward", py_forward, METH_O),
    METHOD("slept_s", py_slept_s, METH_O),
    METHOD("flows_due", py_flows_due, METH_O),
    METHOD("copy_flow", py_copy_flow, METH_FASTCALL),
    METHOD("forward_flow", py_forward_flow, METH_FASTCALL),
    METHOD("flow_counters", py_flow_counters, METH_O),
    METHOD("open_channels", py_open_channels, METH_NOARGS),
    {0},
};

static PyType_Slot relay_slots[] = {
    {Py_tp_new, relay_new}, {Py_tp_dealloc, relay_dealloc}, {Py_tp_methods, relay_methods}, {0}};

PyType_Spec relay_spec = {"meshd.native.Relay", sizeof(Relay), 0, Py_TPFLAGS_DEFAULT, relay_slots};
