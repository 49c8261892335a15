#include "binding.h"
#include "py_array.h"
#include "round.h"

typedef struct {
    PyObject_HEAD
    struct member member;
    uint32_t epoch;
    int64_t bound_ns;
    bool busy; /* a collective is under way, and `in` and `out` are held for it */
    struct collective collective;
    struct array in, out;
    struct held_pages held;
} Exchange;

static bool attach(Exchange *self, PyObject *pages, uint32_t slot_bytes) {
    struct member *member = &self->member;
    if (!hold_pages(pages, slot_bytes, &self->held, &member->geometry)) return false;
    if (member->rank >= self->held.count || self->held.buffers[member->rank].readonly) {
        PyErr_SetString(PyExc_ValueError, "a member needs a writable page of its own");
        return false;
    }
    for (uint32_t rank = 0; rank < self->held.count; rank++) {
        if (!check_header(&self->held.buffers[rank], PAGE_MAGIC)) return false;
        member->pages[rank] = self->held.buffers[rank].buf;
    }
    struct lane *own = lane_of(member->pages[member->rank], member->geometry, member->rank);
    member->round = atomic_load(&own->counter);
    return true;
}

static PyObject *exchange_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Exchange *self = (Exchange *)PyType_GenericAlloc(type, 0);
    PyObject *pages;
    uint32_t slot_bytes;
    double bound_s;
    int spin;
    if (!self ||
        !PyArg_ParseTuple(args, "OIIIidp", &pages, &slot_bytes, &self->member.rank, &self->epoch,
                          &self->member.relay_fd, &bound_s, &spin) ||
        !attach(self, pages, slot_bytes)) {
        Py_XDECREF((PyObject *)self);
        return NULL;
    }
    self->bound_ns = (int64_t)(bound_s * 1e9);
    self->member.patience.spin = spin;
    return (PyObject *)self;
}

static void drop_arrays(Exchange *self) {
    array_return(&self->in);
    array_return(&self->out);
    self->busy = false;
}

static void exchange_dealloc(Exchange *self) {
    drop_arrays(self);
    release_pages(&self->held);
    free_object(self);
}

static void stamp_shape(struct stamp *stamp, int ndim, const Py_intptr_t *shape) {
    stamp->ndim = (uint16_t)ndim;
    for (int axis = 0; axis < ndim; axis++) {
        uint64_t length = (uint64_t)shape[axis];
        stamp->shape_hash = (stamp->shape_hash ^ length) * 0x9e3779b97f4a7c15u + 1;
        if (axis < STAMP_DIMS) stamp->shape[axis] = (uint32_t)length;
    }
}

static void prepare(Exchange *self, const struct call *call, size_t bytes) {
    self->collective = (struct collective){
        .stamp = {.step = call->step, .epoch = self->epoch, .operation = call->operation,
                  .root = call->root, .dtype = call->dtype},
        .fold = fold_for(call->operation, call->dtype),
        .in = call->in,
        .out = call->out,
        .bytes = bytes,
    };
}

bool is_exchange(PyObject *object) {
    return PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)exchange_dealloc;
}

enum outcome exchange_call(PyObject *exchange, const struct call *call) {
    Exchange *self = (Exchange *)exchange;
    if (call) {
        prepare(self, call, call->count * (call->dtype & 0xffu));
        stamp_shape(&self->collective.stamp, 1, &(Py_intptr_t){(Py_intptr_t)call->count});
    }
    return collective_run(&self->member, &self->collective, self->bound_ns, &(int64_t){0});
}

static bool arrays_fit(const Exchange *self, const struct array *in, bool gathers) {
    const struct array *out = &self->out;
    if (out->dtype != in->dtype || out->ndim != in->ndim + gathers) return false;
    if (gathers && out->shape[0] != self->member.geometry.size) return false;
    for (int axis = 0; axis < in->ndim; axis++)
        if (out->shape[axis + gathers] != in->shape[axis]) return false;
    uintptr_t from = (uintptr_t)in->data, to = (uintptr_t)out->data;
    return (from == to && !gathers) || from + in->bytes <= to || to + out->bytes <= from;
}

static bool take_arrays(Exchange *self, struct call *call, PyObject *x, PyObject *out) {
    const struct array *in = x == out ? &self->out : &self->in;
    if (!array_borrow(out, true, &self->out) || (x != out && !array_borrow(x, false, &self->in)))
        return false;
    bool unfolded = call->operation & UNFOLDED;
    call->operation &= (uint16_t)~UNFOLDED;
    call->dtype = in->dtype;
    call->in = in->data;
    call->out = self->out.data;
    prepare(self, call, in->bytes);
    stamp_shape(&self->collective.stamp, in->ndim, in->shape);
    if (unfolded) self->collective.fold = NULL;
    bool gathers = unfolded || call->operation == GATHER || call->operation == BARRIER;
    return (gathers || self->collective.fold || call->operation == BROADCAST) &&
           arrays_fit(self, in, gathers);
}

/* False with an exception set. Otherwise the collective has begun if `busy` is set. */
static bool begin(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t operation, root;
    if (!check_arity(count, 5) || !as_u32(args[0], &operation) || !as_u32(args[1], &root))
        return false;
    uint64_t step = PyLong_AsUnsignedLongLong(args[2]);
    if (step == UINT64_MAX && PyErr_Occurred()) return false;
    if (self->busy || (operation & ~UNFOLDED) > BARRIER || root >= self->member.geometry.size) {
        PyErr_SetString(PyExc_RuntimeError,
                        self->busy ? "another collective is under way" : "no such collective");
        return false;
    }
    struct call call = {.operation = (uint16_t)operation, .root = (uint16_t)root, .step = step};
    self->busy = take_arrays(self, &call, args[3], args[4]);
    if (!self->busy) drop_arrays(self);
    return true;
}

static bool check_busy(Exchange *self) {
    if (!self->busy) PyErr_SetString(PyExc_RuntimeError, "no collective is under way");
    return self->busy;
}

static PyObject *exchange_resume(Exchange *self, PyObject *unused) {
    if (!check_busy(self)) return NULL;
    enum outcome outcome;
    int64_t deadline_ns = 0;
    WAIT(outcome, &self->member.patience,
         collective_run(&self->member, &self->collective, self->bound_ns, &deadline_ns));
    if (outcome == INTERRUPTED) return NULL;
    if (outcome == DONE) drop_arrays(self);
    return PyLong_FromLong(outcome);
}

static PyObject *exchange_run(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    if (!begin(self, args, count)) return NULL;
    return self->busy ? exchange_resume(self, NULL) : PyLong_FromLong(UNFIT);
}

static PyObject *exchange_begin(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    return begin(self, args, count) ? PyBool_FromLong(self->busy) : NULL;
}

static PyObject *exchange_act(Exchange *self, PyObject *unused) {
    if (!check_busy(self)) return NULL;
    enum outcome outcome = collective_act(&self->member, &self->collective);
    if (outcome == DONE) drop_arrays(self);
    return PyLong_FromLong(outcome);
}

static PyObject *exchange_missing(Exchange *self, PyObject *unused) {
    return PyLong_FromLong(round_missing(&self->member));
}

static PyObject *exchange_round(Exchange *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(self->member.round);
}

static PyObject *exchange_stamp(Exchange *self, PyObject *number) {
    uint32_t rank;
    if (!as_u32(number, &rank)) return NULL;
    struct stamp s = round_slot(&self->member, rank % self->member.geometry.size)->stamp;
    return Py_BuildValue("IKKHHHH(IIIIII)K", s.epoch, (unsigned long long)s.step,
                         (unsigned long long)s.round, s.operation, s.root, s.dtype, s.ndim,
                         s.shape[0], s.shape[1], s.shape[2], s.shape[3], s.shape[4], s.shape[5],
                         (unsigned long long)s.shape_hash);
}

static PyMethodDef exchange_methods[] = {
    METHOD("run", exchange_run, METH_FASTCALL),
    METHOD("resume", exchange_resume, METH_NOARGS),
    METHOD("begin", exchange_begin, METH_FASTCALL),
    METHOD("act", exchange_act, METH_NOARGS),
    METHOD("missing", exchange_missing, METH_NOARGS),
    METHOD("round", exchange_round, METH_NOARGS),
    METHOD("stamp", exchange_stamp, METH_O),
    {0},
};

static PyType_Slot exchange_slots[] = {{Py_tp_new, exchange_new},
                                       {Py_tp_dealloc, exchange_dealloc},
                                       {Py_tp_methods, exchange_methods},
                                       {0}};

PyType_Spec exchange_spec = {"meshd.native.Exchange", sizeof(Exchange), 0, Py_TPFLAGS_DEFAULT,
                             exchange_slots};
