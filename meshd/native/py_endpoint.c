#include "py_endpoint.h"

#include <structmember.h>

#include "channel.h"
#include "wire.h"

#define UNFROZEN UINT64_MAX

static bool is_sending(Endpoint *self, uint32_t to) { return self->traffic[to].send.to != NOBODY; }

static bool is_lending(Endpoint *self, uint32_t to) {
    struct transfer *send = &self->traffic[to].send;
    return is_sending(self, to) && send->begun && send->envelope.label.is_lent;
}

static bool awaits_fold(Endpoint *self) {
    return self->round_outcome == TIMED_OUT && self->collective.next == TO_FOLD;
}

/* Joining an epoch. */

static PyObject *endpoint_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Endpoint *self = (Endpoint *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    if (!(self->traffic = PyMem_Calloc(MAX_RANKS, sizeof *self->traffic))) return PyErr_NoMemory();
    for (uint32_t rank = 0; rank < MAX_RANKS; rank++)
        self->traffic[rank].send = (struct transfer){&self->member, .to = NOBODY, .source = NOBODY};
    return (PyObject *)self;
}

/* At a snapshot every channel was empty, so what was under way goes on in the new ones. */
static bool carry_over(Endpoint *self) {
    struct member *member = &self->member;
    member->activity = 0;
    for (uint32_t rank = 0; rank < member->geometry.size; rank++) {
        struct peer *peer = &member->peers[rank];
        *peer = (struct peer){.first = peer->first, .end = peer->end, .arriving = peer->arriving};
        if (is_sending(self, rank) && (errno = channel_open(member, rank)))
            return PyErr_SetFromErrno(PyExc_OSError) != NULL;
    }
    if (self->round_outcome == TIMED_OUT) collective_post_again(member, &self->collective);
    return true;
}

static PyObject *endpoint_join(Endpoint *self, PyObject *args) {
    struct member *member = &self->member;
    PyObject *pages, *doors, *node;
    disconnect_member(member);
    release_pages(&self->held);
    PyBuffer_Release(&self->gauge);
    if (!PyArg_ParseTuple(args, "OOO&IiiOw*", &pages, &doors, as_geometry, &member->geometry,
                          &member->rank, &member->page_fd, &member->relay_fd, &node, &self->gauge) ||
        !(self->node = node_of(node)) || !attach_member(member, pages, doors, &self->held))
        return NULL;
    Py_XDECREF(self->node_holder);
    self->node_holder = Py_NewRef(node);
    *(uint64_t *)self->gauge.buf = self->calls;
    return carry_over(self) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *endpoint_connect(Endpoint *self, PyObject *args) {
    return connect_member(&self->member, args);
}

static PyObject *endpoint_is_flushed(Endpoint *self, PyObject *unused) {
    return PyBool_FromLong(wire_is_flushed(&self->member));
}

static PyObject *endpoint_enter(Endpoint *self, PyObject *counts) {
    if (counts == Py_True) endpoint_count_call(self);
    return PyBool_FromLong(ring_has_news(self->node));
}

/* Beginning a send, a receive or a round. */

static bool as_peer(Endpoint *self, PyObject *number, uint32_t *rank) {
    if (!as_u32(number, rank)) return false;
    if (*rank < self->member.geometry.size && *rank != self->member.rank) return true;
    return PyErr_Format(PyExc_IndexError, "no such peer") != NULL;
}

/* The caller keeps `owner`, which must be of a kind whose memory stays where it is. */
static bool memory_of(PyObject *owner, int flags, unsigned char **data, size_t *bytes) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(owner, &buffer, flags) < 0) return false;
    *data = buffer.buf;
    *bytes = (size_t)buffer.len;
    PyBuffer_Release(&buffer);
    return true;
}

/* Returns whether the send is over. A frozen one writes nothing more, and only sees its loan out. */
static bool push(Endpoint *self, uint32_t to, bool frozen) {
    struct traffic *traffic = &self->traffic[to];
    while (is_sending(self, to) && (!frozen || is_lending(self, to)))
        if (transfer_act(&traffic->send) == TIMED_OUT) break;
    if (is_sending(self, to)) return false;
    Py_CLEAR(traffic->sent_from);
    return true;
}

static PyObject *endpoint_send(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t to;
    unsigned char *data;
    size_t bytes;
    if (!check_arity(count, 5) || !as_peer(self, args[0], &to) ||
        !memory_of(args[4], PyBUF_SIMPLE, &data, &bytes))
        return NULL;
    if (is_sending(self, to)) return PyErr_Format(PyExc_RuntimeError, "a send is under way");
    struct transfer *send = &self->traffic[to].send;
    send->envelope.label = script_label(as_u64(args[1]), as_u64(args[2]), as_u64(args[3]));
    send->envelope.shape[0] = bytes;
    send->payload = data;
    send->to = to;
    if ((errno = transfer_begin(send))) {
        send->to = NOBODY;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    self->traffic[to].sent_from = Py_NewRef(args[4]);
    return PyBool_FromLong(push(self, to, false));
}

struct letter *endpoint_open_letter(Endpoint *self, uint32_t source) {
    struct member *member = &self->member;
    struct peer *peer = &member->peers[source];
    if (!peer->arriving && channel_available(member, source)) inbox_take_in(member, source);
    return peer->arriving && peer->arriving->state == OPENED ? peer->arriving : NULL;
}

bool endpoint_fill_letter(Endpoint *self, uint32_t source) {
    struct member *member = &self->member;
    struct peer *peer = &member->peers[source];
    while (peer->arriving && inbox_can_take_in(member, source)) inbox_take_in(member, source);
    if (peer->arriving) return false;
    inbox_remove(member, source, &peer->first);
    Py_CLEAR(self->traffic[source].received_into);
    return true;
}

static PyObject *endpoint_accept(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    uint32_t source;
    unsigned char *data;
    size_t bytes;
    if (!check_arity(count, 2) || !as_peer(self, args[0], &source) ||
        !memory_of(args[1], PyBUF_WRITABLE, &data, &bytes))
        return NULL;
    struct letter *letter = endpoint_open_letter(self, source);
    if (!letter || letter->bytes > bytes) return PyErr_Format(PyExc_ValueError, "no letter fits");
    inbox_claim(&self->member, source, letter, data);
    self->traffic[source].received_into = Py_NewRef(args[1]);
    return PyBool_FromLong(endpoint_fill_letter(self, source));
}

static enum outcome act_on_round(Endpoint *self) {
    enum outcome outcome = collective_act(&self->member, &self->collective);
    if (outcome == DONE || outcome == MISMATCH) {
        self->round_outcome = outcome;
        Py_CLEAR(self->collective_in);
        Py_CLEAR(self->collective_out);
    }
    return outcome;
}

void endpoint_act_on_rounds(Endpoint *self) {
    while (self->round_outcome == TIMED_OUT && act_on_round(self) != TIMED_OUT) {}
}

void endpoint_begin_round(Endpoint *self, struct collective collective, PyObject *in, PyObject *out) {
    self->collective = collective;
    self->collective.stamp.shape_hash = collective.bytes;
    self->collective.fold = fold_for(collective.stamp.operation, collective.stamp.dtype);
    collective_plan(&self->member, &self->collective);
    self->collective_in = Py_NewRef(in);
    self->collective_out = Py_NewRef(out);
    self->round_outcome = TIMED_OUT;
    endpoint_act_on_rounds(self);
}

static PyObject *endpoint_py_begin_round(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    struct collective it = {0};
    unsigned char *in;
    size_t out_bytes;
    if (!check_arity(count, 5) || !memory_of(args[3], PyBUF_SIMPLE, &in, &it.bytes) ||
        !memory_of(args[4], PyBUF_WRITABLE, &it.out, &out_bytes))
        return NULL;
    it.in = in;
    it.stamp = (struct stamp){.step = as_u64(args[0]), .operation = (uint16_t)as_u64(args[1]),
                              .dtype = (uint16_t)as_u64(args[2])};
    if (self->round_outcome != DONE || out_bytes != it.bytes ||
        (it.bytes && !fold_for(it.stamp.operation, it.stamp.dtype)))
        return PyErr_Format(PyExc_ValueError, "that round cannot begin");
    endpoint_begin_round(self, it, args[3], args[4]);
    Py_RETURN_NONE;
}

/* Making progress. */

static uint64_t released_by(struct member *member, uint32_t rank) {
    struct flow *flow = flow_from(member, rank);
    return atomic_load(&lane_of(member->pages[rank], rank)->counter) + atomic_load(&flow->sent) +
           atomic_load(&flow->taken);
}

/* Counters only rise, so their sum stays the same only while nothing happens. */
static uint64_t look(Endpoint *self) {
    uint64_t sum = atomic_load(&self->pokes);
    for (uint32_t rank = 0; rank < self->member.geometry.size; rank++)
        if (rank != self->member.rank) sum += released_by(&self->member, rank);
    return sum;
}

static bool add_news(PyObject *list, PyObject *item) {
    bool added = item && PyList_Append(list, item) == 0;
    Py_XDECREF(item);
    return added;
}

static bool advance_peer(Endpoint *self, uint32_t rank, bool frozen, PyObject *news) {
    if (is_sending(self, rank) && push(self, rank, frozen) &&
        !add_news(news, Py_BuildValue("iI", RELEASED, rank)))
        return false;
    if (self->traffic[rank].received_into)
        return !endpoint_fill_letter(self, rank) || add_news(news, Py_BuildValue("iI", FILLED, rank));
    struct letter *letter = endpoint_open_letter(self, rank);
    if (!letter) return true;
    struct label label = letter->label;
    return add_news(news, tuple_of((uint64_t[]){FOUND, rank, label.context, label.tag, label.step,
                                                letter->bytes}, 6));
}

static PyObject *endpoint_advance(Endpoint *self, PyObject *cut) {
    uint64_t last_round = cut == Py_None ? UNFROZEN : as_u64(cut);
    wire_pump(&self->member);
    self->looked_at = look(self);
    if (last_round == UNFROZEN)
        endpoint_act_on_rounds(self);
    else if (awaits_fold(self) && self->member.round <= last_round)
        act_on_round(self);
    PyObject *news = PyList_New(0);
    for (uint32_t rank = 0; news && rank < self->member.geometry.size; rank++)
        if (rank != self->member.rank && !advance_peer(self, rank, last_round != UNFROZEN, news))
            Py_CLEAR(news);
    return news;
}

static PyObject *endpoint_has_reached(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 2)) return NULL;
    bool reached = !awaits_fold(self) || self->member.round > as_u64(args[0]);
    reached &= wire_is_flushed(&self->member);
    for (uint32_t rank = 0; reached && rank < self->member.geometry.size; rank++) {
        PyObject *sent = PyTuple_GetItem(args[1], rank);
        if (!sent) return NULL;
        reached = self->member.peers[rank].read >= as_u64(sent) && !is_lending(self, rank);
    }
    return PyBool_FromLong(reached);
}

/* Waiting. */

struct watch {
    Endpoint *endpoint;
    uint64_t looked_at;
    bool in_round, heeds_tickets;
};

static uint32_t watch_lacking(void *subject) {
    struct watch *watch = subject;
    Endpoint *self = watch->endpoint;
    /* Before the look: a rank whose slot arrives later is then either named here or seen there. */
    uint32_t round = watch->in_round ? round_lacking(&self->member) : 0;
    if (look(self) != watch->looked_at || (watch->heeds_tickets && ring_has_news(self->node)))
        return 0;
    return round | AWAITS_BYTES | AWAITS_ROOM | AWAITS_OWNER;
}

static PyObject *endpoint_wait(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 2)) return NULL;
    struct member *member = &self->member;
    struct watch watch = {self, self->looked_at, awaits_fold(self), args[1] == Py_True};
    struct need need = {.lacking = watch_lacking, .subject = &watch, .leaves_channels = true};
    int64_t bound_ns = (int64_t)(PyFloat_AsDouble(args[0]) * 1e9), deadline_ns = 0;
    member->patience.spin = self->node->patience.spin;
    for (uint32_t rank = 0; rank < member->geometry.size; rank++)
        if (rank != member->rank && member_shares_core(member, rank)) member->patience.spin = false;
    enum outcome outcome;
    PyThreadState *thread = NULL;
    lend_gil(&member->patience, &thread);
    outcome = member_await(member, need, bound_ns > 0 ? bound_ns : 1, &deadline_ns);
    regain_gil(&member->patience, thread);
    return PyLong_FromLong(outcome == INTERRUPTED ? DONE : outcome);
}

static PyObject *endpoint_poke(Endpoint *self, PyObject *unused) {
    atomic_fetch_add(&self->pokes, 1);
    wake_fence();
    door_knock(&self->member.doors[self->member.rank], AWAITS_OWNER);
    Py_RETURN_NONE;
}

static PyObject *endpoint_stall(Endpoint *self, PyObject *unused) {
    struct member *member = &self->member;
    uint64_t released[MAX_RANKS] = {0}, seen[MAX_RANKS] = {0}, rounds[MAX_RANKS];
    for (uint32_t rank = 0; rank < member->geometry.size; rank++) {
        rounds[rank] = atomic_load(&lane_of(member->pages[rank], rank)->counter);
        if (rank == member->rank) continue;
        released[rank] = member->peers[rank].sent + member->peers[rank].taken;
        seen[rank] = released_by(member, rank) - rounds[rank];
    }
    if (look(self) != self->looked_at) Py_RETURN_NONE;
    uint32_t size = member->geometry.size;
    return Py_BuildValue("NNN", tuple_of(released, size), tuple_of(seen, size), tuple_of(rounds, size));
}

static PyMethodDef endpoint_methods[] = {
    METHOD("join", endpoint_join, METH_VARARGS),
    METHOD("connect", endpoint_connect, METH_VARARGS),
    METHOD("is_flushed", endpoint_is_flushed, METH_NOARGS),
    METHOD("enter", endpoint_enter, METH_O),
    METHOD("send", endpoint_send, METH_FASTCALL),
    METHOD("accept", endpoint_accept, METH_FASTCALL),
    METHOD("begin_round", endpoint_py_begin_round, METH_FASTCALL),
    METHOD("advance", endpoint_advance, METH_O),
    METHOD("has_reached", endpoint_has_reached, METH_FASTCALL),
    METHOD("wait", endpoint_wait, METH_FASTCALL),
    METHOD("poke", endpoint_poke, METH_NOARGS),
    METHOD("stall", endpoint_stall, METH_NOARGS),
    METHOD("swap", endpoint_swap, METH_FASTCALL),
    METHOD("defer", endpoint_defer, METH_FASTCALL),
    METHOD("serve_deferred", endpoint_serve_deferred, METH_O),
    METHOD("hand_over", endpoint_hand_over, METH_NOARGS),
    METHOD("reduce_among", endpoint_reduce_among, METH_FASTCALL),
    METHOD("reduce", endpoint_reduce, METH_FASTCALL),
    METHOD("send_bytes", endpoint_send_bytes, METH_FASTCALL),
    METHOD("receive_bytes", endpoint_receive_bytes, METH_FASTCALL),
    {0},
};

static PyMemberDef endpoint_members[] = {
    {"calls", T_ULONGLONG, offsetof(Endpoint, calls), READONLY, NULL},
    {"round_outcome", T_INT, offsetof(Endpoint, round_outcome), READONLY, NULL},
    {"round_bytes", T_PYSSIZET, offsetof(Endpoint, collective.bytes), READONLY, NULL},
    {"round_dtype", T_USHORT, offsetof(Endpoint, collective.stamp.dtype), READONLY, NULL},
    {"deferred_count", T_INT, offsetof(Endpoint, deferred_count), READONLY, NULL},
    {"is_quiet", T_BOOL, offsetof(Endpoint, is_quiet), 0, NULL},
    {0},
};

/* It has no destructor: a script's one endpoint lasts as long as its process. */
static PyType_Slot endpoint_slots[] = {{Py_tp_new, endpoint_new},
                                       {Py_tp_methods, endpoint_methods},
                                       {Py_tp_members, endpoint_members},
                                       {0}};

PyType_Spec endpoint_spec = {"meshd.native.Endpoint", sizeof(Endpoint), 0, Py_TPFLAGS_DEFAULT,
                             endpoint_slots};
