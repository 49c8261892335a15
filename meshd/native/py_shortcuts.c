/* A script's commonest calls, in one piece, for when they are small and nothing else is going on.
 *
 * None of them sleeps or raises. Each goes as far as it can within microseconds, and says how far
 * that was. Python's general path does the rest, and names any mistake. */
#include <stdlib.h>

#include "channel.h"
#include "py_endpoint.h"

#include "wire.h"

#define ANY_TAG (-1)
#define PROC_NULL (-2)
#define ENVELOPE_BYTES (sizeof(struct label) + sizeof(uint64_t))
#define MAX_SHORT_BYTES (64u << 10)

static alignas(LINE) unsigned char scratch[2][MAX_SHORT_BYTES]; /* the GIL guards it */

static bool is_open(Endpoint *self) { return self->is_quiet && !ring_has_news(self->node); }

static bool is_of_a_collective(struct label label) { return label.context % 2; }

static PyObject *counted(Endpoint *self, long outcome) {
    if (outcome == DONE) endpoint_count_call(self);
    return PyLong_FromLong(outcome);
}

/* The rank in the whole group of a communicator's member, if it is another than ours. */
static uint32_t peer_at(Endpoint *self, PyObject *ranks, long index) {
    if (index < 0 || index >= Py_SIZE(ranks)) return NOBODY;
    uint32_t rank = (uint32_t)PyLong_AsLong(PyTuple_GetItem(ranks, index));
    return rank < self->member.geometry.size && rank != self->member.rank ? rank : NOBODY;
}

/* Sending. A *short* message is released in one piece. */

static size_t padded(size_t bytes) {
    return ENVELOPE_BYTES + bytes + padding_after(ENVELOPE_BYTES + bytes);
}

static bool is_short(struct member *member, size_t bytes) {
    return padded(bytes) <= member->geometry.channel_bytes / 4 && bytes <= MAX_SHORT_BYTES;
}

static bool has_room(struct member *member, uint32_t to, size_t bytes) {
    /* A shortcut does not wait for a line, so it sends there only what a socket takes at once. */
    if (to == NOBODY || (line_to(member, to) && (bytes > STAGING_BYTES || !wire_is_flushed(member))))
        return false;
    return is_short(member, bytes) && channel_open(member, to) == 0 &&
           channel_room(member, to, padded(bytes)) >= padded(bytes);
}

/* To one of `ranks` or, if `to` is None, to all but us. It sends to all of those, or to none. */
static bool send_short(Endpoint *self, PyObject *ranks, PyObject *to, struct label label,
                       const struct piece *piece) {
    struct member *member = &self->member;
    bool to_all = to == Py_None && is_of_a_collective(label);
    long first = to_all ? 0 : as_small_number(to), end = to_all ? Py_SIZE(ranks) : first + 1;
    for (long index = first; index < end; index++) {
        uint32_t rank = peer_at(self, ranks, index);
        if (!(to_all && rank == NOBODY) && !has_room(member, rank, piece->bytes)) return false;
    }
    if (!is_short(member, piece->bytes)) return false;
    if (piece->layout) piece_copy(piece, scratch[0], piece->bytes, false);
    struct {
        struct label label;
        uint64_t bytes;
    } envelope = {label, piece->bytes};
    for (long index = first; index < end; index++) {
        uint32_t rank = peer_at(self, ranks, index);
        if (rank == NOBODY) continue;
        channel_write(member, rank, &envelope, sizeof envelope);
        channel_write(member, rank, piece->layout ? scratch[0] : piece->data, piece->bytes);
        channel_write(member, rank, NULL, padding_after(ENVELOPE_BYTES + piece->bytes));
        channel_release(member, rank);
    }
    return true;
}

/* Receiving. */

struct awaited {
    struct member *member;
    uint32_t source;
};

static bool has_come(void *subject) {
    struct awaited *it = subject;
    if (line_to(it->member, it->source)) wire_pump(it->member);
    return it->member->peers[it->source].arriving || channel_available(it->member, it->source);
}

/* The source's next letter, if it comes soon and is short. */
static struct letter *next_short(Endpoint *self, uint32_t source) {
    struct member *member = &self->member;
    struct awaited awaited = {member, source};
    if (!has_come(&awaited)) {
        member->patience.spin = self->node->patience.spin && !member_shares_core(member, source);
        if (!linger(&member->patience, has_come, &awaited)) return NULL;
    }
    struct letter *letter = endpoint_open_letter(self, source);
    return letter && !letter->label.is_lent && is_short(member, letter->bytes) ? letter : NULL;
}

static bool is_for(const struct letter *letter, uint64_t context, long tag) {
    return letter->label.context == context && (tag == ANY_TAG || letter->label.tag == (uint64_t)tag);
}

static bool fits(const struct letter *letter, const struct piece *piece, uint64_t chain) {
    bool is_alike = !((letter->label.step ^ piece->marks ^ chain) & ~(uint64_t)MARKED_AS_ROWS);
    bool may_be_shorter = !is_of_a_collective(letter->label);
    return is_alike && letter->bytes <= piece->bytes && (may_be_shorter || letter->bytes == piece->bytes);
}

static void receive_short(Endpoint *self, uint32_t source, struct letter *letter,
                          const struct piece *piece) {
    size_t bytes = letter->bytes;
    inbox_claim(&self->member, source, letter, piece->layout ? scratch[0] : piece->data);
    endpoint_fill_letter(self, source);
    if (piece->layout) piece_copy(piece, scratch[0], bytes, true);
}

/* Deferred receives. They are older than any blocking one, so a letter goes to them first. */

static struct deferred *taker_of(Endpoint *self, uint32_t source, const struct letter *letter) {
    for (struct deferred *it = self->deferred; it < self->deferred + self->deferred_count; it++)
        if (it->source == source && is_for(letter, it->context, it->tag)) return it;
    return NULL;
}

static void forget(struct deferred deferred) {
    Py_DECREF(deferred.piece.array);
    Py_XDECREF(deferred.piece.layout_holder);
    Py_DECREF(deferred.task);
}

static void set_field(PyObject *task, PyObject **name, const char *text, PyObject *value) {
    if (!*name) *name = PyUnicode_InternFromString(text);
    if (!value || PyObject_SetAttr(task, *name, value) < 0) abort(); /* no memory is left at all */
    Py_DECREF(value);
}

static bool complete(Endpoint *self, struct deferred *taker, struct letter *letter) {
    static PyObject *tag, *size, *done;
    if (!fits(letter, &taker->piece, 0)) return false;
    struct deferred deferred = *taker;
    struct deferred *end = self->deferred + --self->deferred_count;
    memmove(taker, taker + 1, (size_t)(end - taker) * sizeof *taker);
    set_field(deferred.task, &tag, "tag", PyLong_FromUnsignedLongLong(letter->label.tag));
    set_field(deferred.task, &size, "size", PyLong_FromSize_t(letter->bytes));
    receive_short(self, deferred.source, letter, &deferred.piece);
    set_field(deferred.task, &done, "done", Py_NewRef(Py_True));
    forget(deferred);
    return true;
}

/* The source's next letter that no deferred receive takes, if it has this context and tag. */
static struct letter *await_short(Endpoint *self, uint32_t source, uint64_t context, long tag) {
    for (struct letter *letter; (letter = next_short(self, source));) {
        struct deferred *taker = taker_of(self, source, letter);
        if (!taker) return is_for(letter, context, tag) ? letter : NULL;
        if (!complete(self, taker, letter)) break;
    }
    return NULL;
}

PyObject *endpoint_defer(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 6)) return NULL;
    struct deferred it = {args[5], as_u64(args[1]), as_small_number(args[4]),
                          peer_at(self, args[0], as_small_number(args[3]))};
    if (!is_open(self) || self->deferred_count == MAX_DEFERRED || it.source == NOBODY ||
        it.tag < ANY_TAG || !piece_of(args[2], true, &it.piece))
        Py_RETURN_FALSE;
    Py_INCREF(it.task);
    Py_INCREF(it.piece.array);
    Py_XINCREF(it.piece.layout_holder);
    self->deferred[self->deferred_count++] = it;
    endpoint_count_call(self);
    Py_RETURN_TRUE;
}

PyObject *endpoint_serve_deferred(Endpoint *self, PyObject *task) {
    for (int at = 0; is_open(self) && at < self->deferred_count;) {
        struct deferred *ours = &self->deferred[at++];
        if (ours->task != task) continue;
        struct letter *letter = next_short(self, ours->source);
        struct deferred *taker = letter ? taker_of(self, ours->source, letter) : NULL;
        if (!taker || !complete(self, taker, letter)) break;
        if (taker == ours) Py_RETURN_TRUE;
        at = 0;
    }
    Py_RETURN_FALSE;
}

PyObject *endpoint_hand_over(Endpoint *self, PyObject *unused) {
    PyObject *tasks = PyList_New(self->deferred_count);
    for (int at = 0; tasks && at < self->deferred_count; at++) {
        PyList_SetItem(tasks, at, Py_NewRef(self->deferred[at].task));
        forget(self->deferred[at]);
    }
    if (tasks) self->deferred_count = 0;
    return tasks;
}

/* Blocking calls. */

static bool is_somebody(PyObject *rank) {
    return rank != Py_Ellipsis && as_small_number(rank) != PROC_NULL;
}

static bool is_ourselves(Endpoint *self, PyObject *ranks, PyObject *rank) {
    long index = as_small_number(rank);
    return index >= 0 && index < Py_SIZE(ranks) && peer_at(self, ranks, index) == NOBODY;
}

/* As along an axis of a periodic grid that has one rank. */
static bool copy_to_ourselves(PyObject *x, PyObject *into) {
    struct piece in, out;
    if (!piece_of(x, false, &in) || !piece_of(into, true, &out) || in.bytes > out.bytes ||
        in.bytes > MAX_SHORT_BYTES || (in.marks ^ out.marks) & ~(uint64_t)MARKED_AS_ROWS)
        return false;
    unsigned char *packed = in.layout || out.layout ? scratch[0] : in.data;
    if (in.layout) piece_copy(&in, packed, in.bytes, false);
    else memmove(packed, in.data, in.bytes);
    if (out.layout) piece_copy(&out, packed, in.bytes, true);
    else memmove(out.data, packed, in.bytes);
    return true;
}

PyObject *endpoint_swap(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 9)) return NULL;
    PyObject *ranks = args[0];
    uint64_t context = as_u64(args[1]), chain = as_u64(args[8]);
    bool sends = is_somebody(args[3]), receives = is_somebody(args[6]);
    uint32_t source = peer_at(self, ranks, as_small_number(args[6]));
    long send_tag = as_small_number(args[4]), receive_tag = as_small_number(args[7]);
    struct piece in, out;
    if (!is_open(self) || !Py_SIZE(ranks)) return counted(self, UNFIT);
    if (is_ourselves(self, ranks, args[3]) && is_ourselves(self, ranks, args[6]) && send_tag >= 0 &&
        (receive_tag == send_tag || receive_tag == ANY_TAG))
        return counted(self, copy_to_ourselves(args[2], args[5]) ? DONE : UNFIT);
    if ((receives && (source == NOBODY || receive_tag < ANY_TAG || !piece_of(args[5], true, &out))) ||
        (sends && (send_tag < 0 || !piece_of(args[2], false, &in))))
        return counted(self, UNFIT);
    if (sends) {
        struct label label = script_label(context, (uint64_t)send_tag, in.marks | chain);
        if (!send_short(self, ranks, args[3], label, &in)) return counted(self, UNFIT);
    }
    if (receives) {
        struct letter *letter = await_short(self, source, context, receive_tag);
        if (!letter || !fits(letter, &out, chain)) return counted(self, sends ? RELEASED : UNFIT);
        receive_short(self, source, letter, &out);
    }
    return counted(self, DONE);
}

PyObject *endpoint_send_bytes(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 6)) return NULL;
    long tag = as_small_number(args[3]);
    if (!is_open(self) || tag < 0 || !PyBytes_CheckExact(args[5])) Py_RETURN_FALSE;
    struct piece piece = {.data = (unsigned char *)PyBytes_AsString(args[5]),
                          .bytes = (size_t)Py_SIZE(args[5])};
    struct label label = script_label(as_u64(args[2]), (uint64_t)tag, as_u64(args[4]));
    if (!send_short(self, args[0], args[1], label, &piece)) Py_RETURN_FALSE;
    endpoint_count_call(self);
    Py_RETURN_TRUE;
}

PyObject *endpoint_receive_bytes(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 5)) return NULL;
    uint32_t source = peer_at(self, args[0], as_small_number(args[1]));
    long tag = as_small_number(args[3]);
    if (!is_open(self) || source == NOBODY || tag < ANY_TAG) Py_RETURN_NONE;
    struct letter *letter = await_short(self, source, as_u64(args[2]), tag);
    if (!letter || letter->label.step != as_u64(args[4])) Py_RETURN_NONE;
    PyObject *data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)letter->bytes);
    if (!data) return NULL;
    struct piece piece = {.data = (unsigned char *)PyBytes_AsString(data)};
    receive_short(self, source, letter, &piece);
    endpoint_count_call(self);
    return data;
}

/* Reductions. */

/* In place if `x` is the ellipsis. NULL unless both are plain and alike. */
static fold_fn *take_operands(long operation, PyObject *x, PyObject *out, struct piece pieces[2]) {
    struct piece *in = &pieces[0], *result = &pieces[1];
    if (operation < 0 || !piece_of(out, true, result)) return NULL;
    if (x == Py_Ellipsis) *in = *result;
    else if (!piece_of(x, false, in) ||
             (in->data < result->data + result->bytes && result->data < in->data + in->bytes))
        return NULL;
    in->marks &= ~(uint64_t)MARKED_AS_ROWS, result->marks &= ~(uint64_t)MARKED_AS_ROWS;
    bool are_alike = !in->layout && !result->layout && in->bytes == result->bytes &&
                     in->marks == result->marks && in->marks <= MARKED_DTYPE;
    return are_alike ? fold_for((enum operation)operation, (uint16_t)in->marks) : NULL;
}

PyObject *endpoint_reduce_among(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 7)) return NULL;
    PyObject *ranks = args[0];
    uint64_t context = as_u64(args[1]), chain = as_u64(args[3]);
    long tag = as_small_number(args[2]), size = Py_SIZE(ranks);
    struct piece pieces[2], *in = &pieces[0];
    fold_fn *fold = take_operands(as_small_number(args[4]), args[5], args[6], pieces);
    if (!is_open(self) || tag < 0 || !fold || !is_summed_by_all(size, in->bytes) ||
        !send_short(self, ranks, Py_None, script_label(context, (uint64_t)tag, in->marks | chain), in))
        return counted(self, UNFIT);
    for (long index = 0; index < size; index++) { /* nothing is taken in until all of it is here */
        uint32_t source = peer_at(self, ranks, index);
        struct letter *letter = source == NOBODY ? NULL : await_short(self, source, context, tag);
        if (source != NOBODY && (!letter || !fits(letter, in, chain))) return counted(self, RELEASED);
    }
    for (long index = 0; index < size; index++) {
        uint32_t source = peer_at(self, ranks, index);
        struct piece part = {.data = scratch[index > 0]};
        if (source == NOBODY)
            memcpy(part.data, in->data, in->bytes);
        else
            receive_short(self, source, self->member.peers[source].arriving, &part);
        if (index) fold(scratch[0], scratch[0], scratch[1], in->bytes);
    }
    memcpy(pieces[1].data, scratch[0], in->bytes);
    return counted(self, DONE);
}

static bool round_has_come(void *member) {
    wire_pump(member);
    return !round_lacking(member);
}

PyObject *endpoint_reduce(Endpoint *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 4)) return NULL;
    struct member *member = &self->member;
    long operation = as_small_number(args[1]);
    struct piece nothing = {Py_None, .data = scratch[0]}, pieces[2] = {nothing, nothing};
    if (!is_open(self) || self->round_outcome != DONE ||
        (operation != BARRIER && !take_operands(operation, args[2], args[3], pieces)))
        return counted(self, UNFIT);

    struct stamp stamp = {.step = as_u64(args[0]), .operation = (uint16_t)operation,
                          .dtype = (uint16_t)pieces[0].marks};
    struct collective collective = {stamp, .in = pieces[0].data, .out = pieces[1].data,
                                    .bytes = pieces[0].bytes};
    endpoint_begin_round(self, collective, pieces[0].array, pieces[1].array);
    while (self->round_outcome == TIMED_OUT) {
        member->patience.spin = self->node->patience.spin && round_is_worth_spinning(member);
        if (!linger(&member->patience, round_has_come, member)) break;
        endpoint_act_on_rounds(self);
    }
    return counted(self, self->round_outcome);
}
