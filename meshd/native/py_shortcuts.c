/* A script's commonest calls, in one piece, for when they are small and nothing else is going on.
 *
 * None of them sleeps or raises. Each goes as far as it can within microseconds, and says how far
 * that was. Python's general path does the rest, and names any mistake. */
#include "channel.h"
#include "py_array.h"
#include "py_endpoint.h"

#define ANY_TAG (-1)
#define ENVELOPE_BYTES (sizeof(struct label) + sizeof(uint64_t))

static bool is_open(Endpoint *self) { return self->is_quiet && !ring_has_news(self->node); }

static long as_number(PyObject *object) {
    long value = PyLong_CheckExact(object) ? PyLong_AsLong(object) : LONG_MIN;
    if (value == -1 && PyErr_Occurred()) value = LONG_MIN, PyErr_Clear();
    return value <= INT32_MAX ? value : LONG_MIN;
}

/* The rank in the whole group of a communicator's member, if it is another than ours. */
static uint32_t peer_at(Endpoint *self, PyObject *ranks, long index) {
    if (index < 0 || index >= PyTuple_Size(ranks)) return NOBODY;
    uint32_t rank = (uint32_t)PyLong_AsLong(PyTuple_GetItem(ranks, index));
    return rank < self->member.geometry.size && rank != self->member.rank ? rank : NOBODY;
}

static bool names_dtype(PyObject *datatype, uint16_t dtype) {
    static PyObject *name;
    if (!name) name = PyUnicode_InternFromString("_dtype");
    PyObject *code = PyObject_GetAttr(datatype, name);
    bool same = code && as_number(code) == dtype;
    Py_XDECREF(code);
    PyErr_Clear();
    return same;
}

/* An array, or [array, datatype] where that is the array's own. The caller's frame holds it. */
static bool take_array(PyObject *spec, bool writable, struct array *array) {
    PyObject *datatype = NULL;
    if (PyList_CheckExact(spec) && PyList_Size(spec) == 2)
        datatype = PyList_GetItem(spec, 1), spec = PyList_GetItem(spec, 0);
    else if (PyTuple_CheckExact(spec) && PyTuple_Size(spec) == 2)
        datatype = PyTuple_GetItem(spec, 1), spec = PyTuple_GetItem(spec, 0);
    if (!array_borrow(spec, writable, array)) return false;
    Py_DECREF(array->holder);
    return !datatype || names_dtype(datatype, array->dtype);
}

/* Messages that are released in one piece. */

static size_t padded(size_t bytes) { return ENVELOPE_BYTES + bytes + padding_after(ENVELOPE_BYTES + bytes); }

static bool is_short(struct member *member, size_t bytes) {
    return padded(bytes) <= member->geometry.channel_bytes / 4;
}

static bool has_room(struct member *member, uint32_t to, size_t bytes) {
    return to != NOBODY && is_short(member, bytes) && channel_open(member, to) == 0 &&
           channel_room(member, to, padded(bytes)) >= padded(bytes);
}

static void send_short(struct member *member, uint32_t to, struct label label, const void *data,
                       size_t bytes) {
    struct {
        struct label label;
        uint64_t bytes;
    } envelope = {label, bytes};
    channel_write(member, to, &envelope, sizeof envelope);
    channel_write(member, to, data, bytes);
    channel_write(member, to, NULL, padding_after(ENVELOPE_BYTES + bytes));
    channel_release(member, to);
}

struct awaited {
    struct member *member;
    uint32_t source;
};

static bool has_come(void *subject) {
    struct awaited *it = subject;
    return it->member->peers[it->source].arriving || channel_available(it->member, it->source);
}

/* The source's next letter, if it comes soon, is short, and has this context and tag. */
static struct letter *await_short(Endpoint *self, uint32_t source, uint64_t context, long tag) {
    struct member *member = &self->member;
    struct awaited awaited = {member, source};
    if (!has_come(&awaited)) {
        member->patience.spin = self->node->patience.spin && !member_shares_core(member, source);
        if (!linger(&member->patience, has_come, &awaited)) return NULL;
    }
    struct letter *letter = endpoint_open_letter(self, source);
    bool fits = letter && is_short(member, letter->bytes) && letter->label.context == context &&
                (tag == ANY_TAG || letter->label.tag == (uint64_t)tag);
    return fits ? letter : NULL;
}

static void receive_short(Endpoint *self, uint32_t source, struct letter *letter, void *out) {
    inbox_claim(&self->member, source, letter, out);
    endpoint_fill_letter(self, source);
}

PyObject *endpoint_swap(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 8)) return NULL;
    PyObject *ranks = args[0];
    uint64_t context = as_u64(args[1]);
    bool sends = args[3] != Py_Ellipsis, receives = args[6] != Py_Ellipsis;
    uint32_t to = peer_at(self, ranks, as_number(args[3]));
    uint32_t source = peer_at(self, ranks, as_number(args[6]));
    long send_tag = as_number(args[4]), receive_tag = as_number(args[7]);
    struct array in, out;
    if (!is_open(self) ||
        (receives && (source == NOBODY || receive_tag < ANY_TAG || !take_array(args[5], true, &out))) ||
        (sends && (send_tag < 0 || !take_array(args[2], false, &in) ||
                   !has_room(&self->member, to, in.bytes))))
        return PyLong_FromLong(UNFIT);

    if (sends) {
        uint64_t marks = in.dtype | (in.ndim > 1 ? MARKED_AS_ROWS : 0);
        send_short(&self->member, to, script_label(context, (uint64_t)send_tag, marks), in.data, in.bytes);
    }
    if (receives) {
        struct letter *letter = await_short(self, source, context, receive_tag);
        if (!letter || letter->bytes > out.bytes || (letter->label.step & ~(uint64_t)MARKED_AS_ROWS) != out.dtype)
            return PyLong_FromLong(sends ? RELEASED : UNFIT);
        receive_short(self, source, letter, out.data);
    }
    endpoint_count_call(self);
    return PyLong_FromLong(DONE);
}

PyObject *endpoint_send_bytes(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 6)) return NULL;
    char *data;
    Py_ssize_t bytes;
    PyObject *ranks = args[0];
    bool to_all = args[1] == Py_Ellipsis;
    long first = to_all ? 0 : as_number(args[1]), end = to_all ? PyTuple_Size(ranks) : first + 1;
    long tag = as_number(args[3]);
    if (!is_open(self) || tag < 0 || !PyBytes_CheckExact(args[5])) Py_RETURN_FALSE;
    PyBytes_AsStringAndSize(args[5], &data, &bytes);
    for (long index = first; index < end; index++) {
        uint32_t to = peer_at(self, ranks, index);
        if (!(to_all && to == NOBODY) && !has_room(&self->member, to, (size_t)bytes)) Py_RETURN_FALSE;
    }
    struct label label = script_label(as_u64(args[2]), (uint64_t)tag, as_u64(args[4]));
    for (long index = first; index < end; index++) {
        uint32_t to = peer_at(self, ranks, index);
        if (to != NOBODY) send_short(&self->member, to, label, data, (size_t)bytes);
    }
    endpoint_count_call(self);
    Py_RETURN_TRUE;
}

PyObject *endpoint_receive_bytes(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 5)) return NULL;
    uint32_t source = peer_at(self, args[0], as_number(args[1]));
    long tag = as_number(args[3]);
    if (!is_open(self) || source == NOBODY || tag < ANY_TAG) Py_RETURN_NONE;
    struct letter *letter = await_short(self, source, as_u64(args[2]), tag);
    if (!letter || letter->label.step != as_u64(args[4])) Py_RETURN_NONE;
    PyObject *data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)letter->bytes);
    if (!data) return NULL;
    receive_short(self, source, letter, PyBytes_AsString(data));
    endpoint_count_call(self);
    return data;
}

/* Rounds. */

static bool round_has_come(void *member) { return !round_lacking(member); }

PyObject *endpoint_reduce(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 4)) return NULL;
    struct member *member = &self->member;
    long operation = as_number(args[1]);
    struct array in, out = {.data = (unsigned char *)self, .holder = Py_None};
    if (!is_open(self) || self->round_outcome != DONE || operation < 0) return PyLong_FromLong(UNFIT);
    if (operation != BARRIER &&
        (!take_array(args[3], true, &out) || !fold_for((enum operation)operation, out.dtype)))
        return PyLong_FromLong(UNFIT);
    const struct array *x = args[2] == Py_Ellipsis ? &out : &in;
    if (x == &in && (!take_array(args[2], false, &in) || in.dtype != out.dtype ||
                     in.bytes != out.bytes || arrays_overlap(&in, &out)))
        return PyLong_FromLong(UNFIT);

    struct stamp stamp = {.step = as_u64(args[0]), .operation = (uint16_t)operation, .dtype = out.dtype};
    endpoint_begin_round(self, (struct collective){stamp, .in = x->data, .out = out.data, .bytes = out.bytes},
                         x->holder, out.holder);
    while (self->round_outcome == TIMED_OUT) {
        member->patience.spin = self->node->patience.spin && round_is_worth_spinning(member);
        if (!linger(&member->patience, round_has_come, member)) break;
        endpoint_act_on_rounds(self);
    }
    if (self->round_outcome == DONE) endpoint_count_call(self);
    return PyLong_FromLong(self->round_outcome);
}
