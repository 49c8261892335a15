#include "py_exchange.h"

#define LETTERS_SHOWN 4 /* of each source */

static bool as_peer(Exchange *self, PyObject *number, uint32_t *rank) {
    long value = PyLong_AsLong(number);
    *rank = value < 0 ? NOBODY : (uint32_t)value;
    if (value >= (long)self->member.geometry.size) PyErr_SetString(PyExc_IndexError, "no such rank");
    return !PyErr_Occurred();
}

static bool take_arrays(Exchange *self, PyObject *x, PyObject *out) {
    struct transfer *transfer = &self->transfer;
    struct array *in = &self->in;
    if (transfer->source != NOBODY && out != Py_None && !array_borrow(out, true, &self->out))
        return false;
    if (transfer->to == NOBODY) return true;
    if (!array_borrow(x, false, in) || (self->out.holder && arrays_overlap(in, &self->out)))
        return false;
    transfer->envelope.label.dtype = in->dtype;
    transfer->envelope.label.ndim = (uint16_t)in->ndim;
    for (int axis = 0; axis < in->ndim; axis++) transfer->envelope.shape[axis] = (uint64_t)in->shape[axis];
    transfer->payload = in->data;
    return true;
}

/* False with an exception set. Otherwise the transfer has begun if `busy` is set. */
static bool begin(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    struct transfer *transfer = &self->transfer;
    if (!check_arity(count, 7) || !exchange_check_idle(self)) return false;
    struct label *label = &transfer->envelope.label;
    label->phase = self->phase;
    label->step = PyLong_AsUnsignedLongLongMask(args[0]);
    label->context = PyLong_AsUnsignedLongLongMask(args[1]);
    if (!as_peer(self, args[4], &transfer->to) || !as_peer(self, args[5], &transfer->source))
        return false;
    long long tag = PyLong_AsLongLong(args[2]);
    label->tag = (uint64_t)tag;
    if (tag < 0 || !take_arrays(self, args[3], args[6])) {
        PyErr_Clear();
        exchange_drop_arrays(self);
        return true;
    }
    if ((errno = transfer_begin(transfer))) {
        PyErr_SetFromErrno(PyExc_OSError);
        exchange_drop_arrays(self);
        return false;
    }
    self->busy = IN_TRANSFER;
    return true;
}

PyObject *exchange_transfer(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    if (!begin(self, args, count)) return NULL;
    return self->busy ? exchange_resume(self, NULL) : PyLong_FromLong(UNFIT);
}

PyObject *exchange_begin_transfer(Exchange *self, PyObject *const *args, Py_ssize_t count) {
    return begin(self, args, count) ? PyBool_FromLong(self->busy) : NULL;
}

/* This may run without the GIL. */
bool accept_if_it_fits(Exchange *self) {
    const struct letter *letter = transfer_found(&self->transfer);
    const struct array *out = &self->out;
    if (!out->holder || out->dtype != letter->label.dtype || out->ndim != letter->label.ndim)
        return false;
    for (int axis = 0; axis < out->ndim; axis++)
        if ((uint64_t)out->shape[axis] != letter->shape[axis]) return false;
    transfer_accept(&self->transfer, out->data);
    return true;
}

static struct letter *found_letter(Exchange *self) {
    struct transfer *transfer = &self->transfer;
    struct letter *letter =
        self->busy == IN_TRANSFER && transfer->source != NOBODY ? transfer_found(transfer) : NULL;
    if (letter && letter->state != CLAIMED) return letter;
    PyErr_SetString(PyExc_RuntimeError, "no message has been found");
    return NULL;
}

PyObject *exchange_found(Exchange *self, PyObject *unused) {
    struct letter *letter = found_letter(self);
    if (!letter) return NULL;
    return Py_BuildValue("HN", letter->label.dtype, tuple_of(letter->shape, letter->label.ndim));
}

PyObject *exchange_accept(Exchange *self, PyObject *out) {
    if (!found_letter(self)) return NULL;
    array_return(&self->out);
    if (out == Py_None)
        transfer_decline(&self->transfer);
    else if (!array_borrow(out, true, &self->out) || !accept_if_it_fits(self))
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
