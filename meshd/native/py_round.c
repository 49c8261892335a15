#include "py_exchange.h"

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

enum outcome exchange_call(Exchange *self, const struct call *call) {
    if (call) {
        prepare(self, call, call->count * (call->dtype & 0xffu));
        stamp_shape(&self->collective.stamp, 1, &(Py_intptr_t){(Py_intptr_t)call->count});
        collective_plan(&self->member, &self->collective);
    }
    enum outcome outcome =
        collective_run(&self->member, &self->collective, self->bound_ns, &(int64_t){0});
    self->busy = outcome == DONE ? IDLE : IN_COLLECTIVE;
    return outcome;
}

static bool arrays_fit(const Exchange *self, const struct array *in, bool gathers) {
    const struct array *out = &self->out;
    if (out->dtype != in->dtype || out->ndim != in->ndim + gathers) return false;
    if (gathers && out->shape[0] != self->member.geometry.size) return false;
    for (int axis = 0; axis < in->ndim; axis++)
        if (out->shape[axis + gathers] != in->shape[axis]) return false;
    return (in->data == out->data && !gathers) || !arrays_overlap(in, out);
}

static bool take_stamp_only(Exchange *self, struct call *call, PyObject *x) {
    if (!array_borrow(x, false, &self->in)) return false;
    call->operation &= (uint16_t)~STAMP_ONLY;
    call->dtype = self->in.dtype;
    call->in = call->out = self->in.data;
    prepare(self, call, 0);
    stamp_shape(&self->collective.stamp, self->in.ndim, self->in.shape);
    return true;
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
    collective_plan(&self->member, &self->collective);
    bool gathers = unfolded || call->operation == GATHER || call->operation == BARRIER;
    return (gathers || self->collective.fold || call->operation == BROADCAST) &&
           arrays_fit(self, in, gathers);
}

bool exchange_take_arrays(Exchange *self, struct call *call, PyObject *x, PyObject *out) {
    if (call->operation & STAMP_ONLY ? take_stamp_only(self, call, x) : take_arrays(self, call, x, out))
        self->busy = IN_COLLECTIVE;
    else
        exchange_drop_arrays(self);
    return self->busy;
}

/* False with an exception set. Otherwise the collective has begun if `busy` is set. */
static bool begin(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t operation, root;
    if (!check_arity(count, 5) || !as_u32(args[0], &operation) || !as_u32(args[1], &root))
        return false;
    uint64_t step = PyLong_AsUnsignedLongLong(args[2]);
    if (step == UINT64_MAX && PyErr_Occurred()) return false;
    if (!exchange_check_idle(self)) return false;
    if ((operation & ~(UNFOLDED | STAMP_ONLY)) > BARRIER || root >= self->member.geometry.size) {
        PyErr_SetString(PyExc_RuntimeError, "no such collective");
        return false;
    }
    struct call call = {.operation = (uint16_t)operation, .root = (uint16_t)root, .step = step};
    exchange_take_arrays(self, &call, args[3], args[4]);
    return true;
}

PyObject *exchange_run(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    enum outcome begun = self->handed_over;
    self->handed_over = DONE;
    if (begun != DONE && count == 5 && args[4] == self->out.holder) return PyLong_FromLong(begun);
    if (!begin(self, args, count)) return NULL;
    return self->busy ? exchange_resume(self, NULL) : PyLong_FromLong(UNFIT);
}

PyObject *exchange_begin(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    return begin(self, args, count) ? PyBool_FromLong(self->busy) : NULL;
}

PyObject *exchange_stamp(Exchange *self, PyObject *number) {
    uint32_t rank;
    if (!as_u32(number, &rank)) return NULL;
    struct stamp s = round_slot(&self->member, rank % self->member.geometry.size)->stamp;
    return Py_BuildValue("IKKHHHH(IIIIII)K", s.epoch, (unsigned long long)s.step,
                         (unsigned long long)s.round, s.operation, s.root, s.dtype, s.ndim,
                         s.shape[0], s.shape[1], s.shape[2], s.shape[3], s.shape[4], s.shape[5],
                         (unsigned long long)s.shape_hash);
}
