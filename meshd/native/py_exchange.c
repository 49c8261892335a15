#include "py_exchange.h"

#include "channel.h"
#include "wire.h"

static bool attach(Exchange *self, PyObject *pages, PyObject *doors) {
    struct member *member = &self->member;
    if (!attach_member(member, pages, doors, &self->held)) return false;
    if (!(self->legs = PyMem_Calloc(self->held.count, sizeof *self->legs))) return PyErr_NoMemory();
    for (uint32_t rank = 0; rank < self->held.count; rank++) self->legs[rank].transfer.member = member;
    return true;
}

static PyObject *exchange_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Exchange *self = (Exchange *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    struct member *member = &self->member;
    PyObject *pages, *doors;
    Py_ssize_t max_inbox_bytes;
    double bound_s;
    int spin;
    if (!PyArg_ParseTuple(args, "OOO&IIiindp", &pages, &doors, as_geometry, &member->geometry,
                          &member->rank, &self->epoch, &member->page_fd, &member->relay_fd,
                          &max_inbox_bytes, &bound_s, &spin) ||
        !attach(self, pages, doors)) {
        Py_DECREF((PyObject *)self);
        return NULL;
    }
    self->bound_ns = (int64_t)(bound_s * 1e9);
    member->max_inbox_bytes = (size_t)max_inbox_bytes;
    member->patience.spin = spin;
    return (PyObject *)self;
}

void exchange_drop_arrays(Exchange *self) {
    array_return(&self->in);
    array_return(&self->out);
    for (struct leg *leg = self->legs; leg; leg = (struct leg *)leg->transfer.next) {
        array_return(&leg->in);
        array_return(&leg->out);
    }
    self->busy = IDLE;
}

static void exchange_dealloc(Exchange *self) {
    exchange_drop_arrays(self);
    if (self->legs) inbox_clear(&self->member);
    disconnect_member(&self->member);
    PyMem_Free(self->legs);
    release_pages(&self->held);
    free_object(self);
}

bool is_exchange(PyObject *object) {
    return PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void *)exchange_dealloc;
}

bool exchange_check_idle(Exchange *self) {
    if (self->busy) PyErr_SetString(PyExc_RuntimeError, "another collective or message is under way");
    return !self->busy;
}

static bool check_busy(Exchange *self) {
    if (!self->busy) PyErr_SetString(PyExc_RuntimeError, "nothing is under way");
    return self->busy;
}

static enum outcome run(Exchange *self, int64_t *deadline_ns) {
    if (self->busy == IN_COLLECTIVE)
        return collective_run(&self->member, &self->collective, self->bound_ns, deadline_ns);
    enum outcome outcome;
    do outcome = transfer_run(&self->legs->transfer, self->bound_ns, deadline_ns);
    while (outcome == FOUND && accept_if_it_fits(self));
    return outcome;
}

enum outcome exchange_go_on(Exchange *self) {
    enum outcome outcome;
    int64_t deadline_ns = 0;
    WAIT(outcome, &self->member.patience, run(self, &deadline_ns));
    if (outcome == DONE) exchange_drop_arrays(self);
    return outcome;
}

PyObject *exchange_resume(Exchange *self, PyObject *unused) {
    if (!check_busy(self)) return NULL;
    enum outcome outcome = exchange_go_on(self);
    return outcome == INTERRUPTED ? NULL : PyLong_FromLong(outcome);
}

static PyObject *exchange_act(Exchange *self, PyObject *unused) {
    if (!check_busy(self)) return NULL;
    enum outcome outcome;
    do outcome = self->busy == IN_COLLECTIVE ? collective_act(&self->member, &self->collective)
                                             : transfer_act(&self->legs->transfer);
    while (outcome == FOUND && accept_if_it_fits(self));
    if (outcome == DONE) exchange_drop_arrays(self);
    return PyLong_FromLong(outcome);
}

/* Waiting for the owner. */

static PyObject *await_owner(Exchange *self, struct need need, int64_t bound_ns) {
    struct node *node = need.subject;
    enum outcome outcome;
    int64_t deadline_ns = 0;
    bool spin = self->member.patience.spin;
    self->member.patience.spin = node->patience.spin && need.at_rest;
    WAIT(outcome, &self->member.patience, member_await(&self->member, need, bound_ns, &deadline_ns));
    self->member.patience.spin = spin;
    return outcome == INTERRUPTED ? NULL : PyLong_FromLong(outcome);
}

static uint32_t ticket_lacking(void *node) { return ring_has_news(node) ? 0 : AWAITS_OWNER; }

static PyObject *exchange_await_ticket(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    struct node *node = check_arity(count, 2) ? node_of(args[0]) : NULL;
    if (!node) return NULL;
    struct need need = {.lacking = ticket_lacking, .subject = node, .at_rest = true};
    return await_owner(self, need, args[1] == Py_True ? self->bound_ns : FOREVER);
}

static uint32_t hold_end_lacking(void *node) {
    return ring_is_holding(((struct node *)node)->ring) ? AWAITS_OWNER : 0;
}

static PyObject *exchange_await_hold_end(Exchange *self, PyObject *object) {
    struct node *node = node_of(object);
    if (!node) return NULL;
    struct need need = {.lacking = hold_end_lacking, .subject = node};
    return await_owner(self, need, self->bound_ns);
}

/* What it tells of itself. */

static bool can_act(Exchange *self) {
    if (self->busy == IN_TRANSFER) return !transfer_lacking(&self->legs->transfer);
    return self->busy == IN_COLLECTIVE &&
           (self->collective.next != TO_FOLD || !round_lacking(&self->member));
}

static PyObject *exchange_can_act(Exchange *self, PyObject *unused) {
    return PyBool_FromLong(can_act(self));
}

static PyObject *exchange_can_drain(Exchange *self, PyObject *unused) {
    return PyBool_FromLong(inbox_can_drain(&self->member) || wire_has_news(&self->member));
}

static PyObject *exchange_stall(Exchange *self, PyObject *unused) {
    struct member *member = &self->member;
    uint64_t released[MAX_RANKS] = {0}, seen[MAX_RANKS] = {0};
    for (uint32_t rank = 0; rank < member->geometry.size; rank++) {
        if (rank == member->rank) continue;
        struct flow *flow = flow_from(member, rank);
        released[rank] = member->round + member->peers[rank].sent + member->peers[rank].taken;
        seen[rank] = atomic_load(&lane_of(member->pages[rank], rank)->counter) +
                     atomic_load(&flow->sent) + atomic_load(&flow->taken);
    }
    /* Counters only rise. So if we cannot move now, we could not with what we have just seen. */
    if (can_act(self) || inbox_can_drain(member)) Py_RETURN_NONE;
    return Py_BuildValue("NN", tuple_of(released, member->geometry.size),
                         tuple_of(seen, member->geometry.size));
}

static PyObject *exchange_drain(Exchange *self, PyObject *unused) {
    return PyBool_FromLong(member_drain(&self->member));
}

static PyObject *exchange_inbox_is_full(Exchange *self, PyObject *unused) {
    return PyBool_FromLong(inbox_is_full(&self->member));
}

static PyObject *exchange_set_phase(Exchange *self, PyObject *phase) {
    return as_u32(phase, &self->phase) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *exchange_missing(Exchange *self, PyObject *unused) {
    return PyLong_FromLong(round_missing(&self->member));
}

static PyObject *exchange_round(Exchange *self, PyObject *unused) {
    return PyLong_FromUnsignedLongLong(self->member.round);
}

static PyObject *exchange_place(Exchange *self, PyObject *unused) {
    struct geometry geometry = self->member.geometry;
    return Py_BuildValue("I(IIIN)", self->member.rank, geometry.size, geometry.slot_bytes,
                         geometry.channel_bytes, PyBool_FromLong(geometry.relayed));
}

static PyObject *exchange_connect(Exchange *self, PyObject *args) {
    return connect_member(&self->member, args);
}

static PyObject *exchange_note_ready(Exchange *self, PyObject *rank) {
    return note_line_ready(&self->member, rank);
}

static PyMethodDef exchange_methods[] = {
    METHOD("connect", exchange_connect, METH_VARARGS),
    METHOD("note_ready", exchange_note_ready, METH_O),
    METHOD("run", exchange_run, METH_FASTCALL),
    METHOD("begin", exchange_begin, METH_FASTCALL),
    METHOD("stamp", exchange_stamp, METH_O),
    METHOD("missing", exchange_missing, METH_NOARGS),
    METHOD("round", exchange_round, METH_NOARGS),
    METHOD("transfer", exchange_transfer, METH_FASTCALL),
    METHOD("begin_transfer", exchange_begin_transfer, METH_FASTCALL),
    METHOD("trade", exchange_trade, METH_FASTCALL),
    METHOD("begin_trade", exchange_begin_trade, METH_FASTCALL),
    METHOD("found", exchange_found, METH_NOARGS),
    METHOD("accept", exchange_accept, METH_O),
    METHOD("quick_allreduce", exchange_quick_allreduce, METH_O),
    METHOD("resume", exchange_resume, METH_NOARGS),
    METHOD("act", exchange_act, METH_NOARGS),
    METHOD("await_ticket", exchange_await_ticket, METH_FASTCALL),
    METHOD("await_hold_end", exchange_await_hold_end, METH_O),
    METHOD("can_act", exchange_can_act, METH_NOARGS),
    METHOD("can_drain", exchange_can_drain, METH_NOARGS),
    METHOD("drain", exchange_drain, METH_NOARGS),
    METHOD("set_phase", exchange_set_phase, METH_O),
    METHOD("place", exchange_place, METH_NOARGS),
    METHOD("stall", exchange_stall, METH_NOARGS),
    METHOD("letters", exchange_letters, METH_NOARGS),
    METHOD("inbox_is_full", exchange_inbox_is_full, METH_NOARGS),
    METHOD("message_counts", exchange_message_counts, METH_NOARGS),
    {0},
};

static PyType_Slot exchange_slots[] = {{Py_tp_new, exchange_new},
                                       {Py_tp_dealloc, exchange_dealloc},
                                       {Py_tp_methods, exchange_methods},
                                       {0}};

PyType_Spec exchange_spec = {"meshd.native.Exchange", sizeof(Exchange), 0, Py_TPFLAGS_DEFAULT,
                             exchange_slots};
