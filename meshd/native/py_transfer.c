#include "py_exchange.h"

#define LETTERS_SHOWN 4 /* of each source */

static bool as_peer(Exchange *self, PyObject *number, uint32_t *rank) {
    long value = PyLong_AsLong(number);
    *rank = value < 0 ? NOBODY : (uint32_t)value;
    if (value >= (long)self->member.geometry.size) PyErr_SetString(PyExc_IndexError, "no such rank");
    return !PyErr_Occurred();
}

static bool take_arrays(struct leg *leg, PyObject *x, PyObject *out) {
    struct transfer *transfer = &leg->transfer;
    struct array *in = &leg->in;
    if (transfer->source != NOBODY && out != Py_None && !array_borrow(out, true, &leg->out))
        return false;
    if (transfer->to == NOBODY) return true;
    if (!array_borrow(x, false, in) || (leg->out.holder && arrays_overlap(in, &leg->out)))
        return false;
    transfer->envelope.label.dtype = in->dtype;
    transfer->envelope.label.ndim = (uint16_t)in->ndim;
    for (int axis = 0; axis < in->ndim; axis++) transfer->envelope.shape[axis] = (uint64_t)in->shape[axis];
    transfer->payload = in->data;
    return true;
}

/* From a step, a context and a tag. False if the tag is unfit. */
static bool take_label(Exchange *self, PyObject *const *args, struct label *label) {
    long long tag = PyLong_AsLongLong(args[2]);
    PyErr_Clear();
    *label = (struct label){.step = PyLong_AsUnsignedLongLongMask(args[0]),
                            .context = PyLong_AsUnsignedLongLongMask(args[1]),
                            .tag = (uint64_t)tag, .phase = (uint16_t)self->phase};
    return tag >= 0;
}

/* These three return false with an exception set. Otherwise the legs have begun if `busy` is set. */

static bool begin_legs(Exchange *self, bool fit) {
    int error = 0;
    for (struct transfer *it = &self->legs->transfer; fit && it && !error; it = it->next)
        error = transfer_begin(it);
    if (fit && !error)
        self->busy = IN_TRANSFER;
    else
        exchange_drop_arrays(self);
    if ((errno = error)) PyErr_SetFromErrno(PyExc_OSError);
    return !error;
}

static bool begin_transfer(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    struct transfer *transfer = &self->legs->transfer;
    if (!check_arity(count, 7) || !exchange_check_idle(self) ||
        !as_peer(self, args[4], &transfer->to) || !as_peer(self, args[5], &transfer->source))
        return false;
    transfer->next = NULL;
    return begin_legs(self, take_label(self, args, &transfer->envelope.label) &&
                                take_arrays(self->legs, args[3], args[6]));
}

/* The legs start with the next rank, so that not everybody turns to the same one first. */
static bool begin_trade(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 5) || !exchange_check_idle(self)) return false;
    uint32_t size = self->member.geometry.size;
    if (PyList_Size(args[3]) != size || PyList_Size(args[4]) != size)
        return PyErr_Format(PyExc_ValueError, "need lists with an item for each rank");
    struct label label;
    bool fit = take_label(self, args, &label);
    for (uint32_t i = 0; i < size; i++) {
        struct leg *leg = &self->legs[i];
        uint32_t rank = (self->member.rank + 1 + i) % size;
        PyObject *x = PyList_GetItem(args[3], rank), *out = PyList_GetItem(args[4], rank);
        leg->transfer.next = i + 1 < size ? &leg[1].transfer : NULL;
        leg->transfer.envelope.label = label;
        leg->transfer.to = x == Py_None ? NOBODY : rank;
        leg->transfer.source = out == Py_None ? NOBODY : rank;
        fit = fit && take_arrays(leg, x, out);
    }
    return begin_legs(self, fit);
}

static PyObject *run_if_begun(Exchange *self) {
    return self->busy ? exchange_resume(self, NULL) : PyLong_FromLong(UNFIT);
}

PyObject *exchange_transfer(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    return begin_transfer(self, args, count) ? run_if_begun(self) : NULL;
}

PyObject *exchange_begin_transfer(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    return begin_transfer(self, args, count) ? PyBool_FromLong(self->busy) : NULL;
}

PyObject *exchange_trade(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    return begin_trade(self, args, count) ? run_if_begun(self) : NULL;
}

PyObject *exchange_begin_trade(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    return begin_trade(self, args, count) ? PyBool_FromLong(self->busy) : NULL;
}

static struct leg *finder(Exchange *self) {
    return (struct leg *)transfer_finder(&self->legs->transfer);
}

/* This may run without the GIL. */
bool accept_if_it_fits(Exchange *self) {
    struct leg *leg = finder(self);
    const struct letter *letter = transfer_found(&leg->transfer);
    const struct array *out = &leg->out;
    if (!out->holder || out->dtype != letter->label.dtype || out->ndim != letter->label.ndim)
        return false;
    for (int axis = 0; axis < out->ndim; axis++)
        if ((uint64_t)out->shape[axis] != letter->shape[axis]) return false;
    transfer_accept(&leg->transfer, out->data);
    return true;
}

static struct leg *checked_finder(Exchange *self) {
    struct leg *leg = self->busy == IN_TRANSFER ? finder(self) : NULL;
    if (!leg) PyErr_SetString(PyExc_RuntimeError, "no message has been found");
    return leg;
}

PyObject *exchange_found(Exchange *self, PyObject *unused) {
    struct leg *leg = checked_finder(self);
    if (!leg) return NULL;
    struct letter *letter = transfer_found(&leg->transfer);
    return Py_BuildValue("IHN", leg->transfer.source, letter->label.dtype,
                         tuple_of(letter->shape, letter->label.ndim));
}

PyObject *exchange_accept(Exchange *self, PyObject *out) {
    struct leg *leg = checked_finder(self);
    if (!leg) return NULL;
    array_return(&leg->out);
    if (out == Py_None)
        transfer_decline(&leg->transfer);
    else if (!array_borrow(out, true, &leg->out) || !accept_if_it_fits(self))
        return PyErr_Format(PyExc_ValueError, "that array does not fit the message");
    Py_RETURN_NONE;
}

PyObject *exchange_letters(Exchange *self, PyObject *unused) {
    PyObject *list = PyList_New(0);
    for (uint32_t source = 0; list && source < self->member.geometry.size; source++) {
        struct letter *letter = self->member.peers[source].first;
        for (int shown = 0; list && letter && shown < LETTERS_SHOWN; shown++, letter = letter->next) {
            struct label label = letter->label;
            PyObject *item =
                Py_BuildValue("IIKKK", source, label.phase, (unsigned long long)label.step,
                              (unsigned long long)label.context, (unsigned long long)label.tag);
            if (!item || PyList_Append(list, item) < 0) Py_CLEAR(list);
            Py_XDECREF(item);
        }
    }
    return list;
}

PyObject *exchange_message_counts(Exchange *self, PyObject *unused) {
    uint64_t sent[MAX_RANKS], received[MAX_RANKS], any = 0;
    uint32_t size = self->member.geometry.size;
    for (uint32_t rank = 0; rank < size; rank++) {
        any |= sent[rank] = self->member.peers[rank].messages_sent;
        any |= received[rank] = self->member.peers[rank].messages_received;
    }
    return Py_BuildValue("NN", tuple_of(sent, any ? size : 0), tuple_of(received, any ? size : 0));
}
