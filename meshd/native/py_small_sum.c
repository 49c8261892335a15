/* `await ctx.allreduce(x)` for a small sum, where making a coroutine takes as long as the round.
 *
 * The call returns a SmallSum, which stands for the coroutine. Awaiting it runs the round from C.
 * For anything else, such as a long wait, a mistake or an attribute, it makes the coroutine after
 * all and passes everything on to that. */
#include "py_exchange.h"

#define SMALL_BYTES 4096

enum { EXCHANGE, OWNER, METHOD_IN_PYTHON }; /* the items of a shortcut, which is a tuple */

typedef struct {
    PyObject_HEAD
    PyObject *shortcut, *x, *out, *coroutine;
    bool is_over; /* and it needed no coroutine */
} SmallSum;

static PyTypeObject *small_sum_type;
static PyObject *out_name, *step_name;

static PyObject *call_in_python(PyObject *shortcut, PyObject *const *args, Py_ssize_t count,
                                PyObject *names) {
    PyObject *listed = PyTuple_New(count), *named = PyDict_New(), *coroutine = NULL;
    bool ok = listed && named;
    for (Py_ssize_t at = 0; ok && at < count; at++) PyTuple_SetItem(listed, at, Py_NewRef(args[at]));
    for (Py_ssize_t at = 0; ok && names && at < PyTuple_Size(names); at++)
        ok = PyDict_SetItem(named, PyTuple_GetItem(names, at), args[count + at]) == 0;
    if (ok) coroutine = PyObject_Call(PyTuple_GetItem(shortcut, METHOD_IN_PYTHON), listed, named);
    Py_XDECREF(listed);
    Py_XDECREF(named);
    return coroutine;
}

/* Returns a borrowed reference. */
static PyObject *coroutine_of(SmallSum *self) {
    if (self->coroutine) return self->coroutine;
    PyObject *names = PyTuple_Pack(1, out_name);
    if (!names) return NULL;
    self->coroutine = call_in_python(self->shortcut, (PyObject *[]){self->x, self->out}, 1, names);
    Py_DECREF(names);
    if (self->coroutine && self->is_over) Py_XDECREF(PyObject_CallMethod(self->coroutine, "close", NULL));
    return self->coroutine;
}

/* Gives the result, or NULL. Without an exception, NULL leaves the call to the coroutine. */
static PyObject *try_round(SmallSum *self) {
    Exchange *exchange = (Exchange *)PyTuple_GetItem(self->shortcut, EXCHANGE);
    struct array x;
    if (exchange->busy || !array_borrow(self->x, false, &x)) return NULL;
    array_return(&x);
    if (x.bytes > SMALL_BYTES) return NULL;
    PyObject *step = PyObject_GetAttr(PyTuple_GetItem(self->shortcut, OWNER), step_name);
    if (!step) return NULL;
    struct call call = {.operation = SUM, .step = as_u64(step)};
    Py_DECREF(step);
    PyObject *out = self->out == Py_None ? array_new_like(self->x) : Py_NewRef(self->out);
    if (!out || !exchange_take_arrays(exchange, &call, self->x, out)) {
        Py_XDECREF(out);
        return NULL;
    }
    enum outcome outcome = exchange_go_on(exchange);
    self->is_over = outcome == DONE || outcome == INTERRUPTED;
    if (outcome == DONE) return out;
    if (!self->is_over) exchange->handed_over = outcome;
    Py_DECREF(self->out);
    self->out = out;
    return NULL;
}

static PySendResult small_sum_send(SmallSum *self, PyObject *value, PyObject **result) {
    if (!self->coroutine && !self->is_over && (*result = try_round(self))) return PYGEN_RETURN;
    *result = NULL;
    if (PyErr_Occurred() || !coroutine_of(self)) return PYGEN_ERROR;
    return PyIter_Send(self->coroutine, value, result);
}

static PyObject *small_sum_next(SmallSum *self) {
    PyObject *result;
    if (small_sum_send(self, Py_None, &result) != PYGEN_RETURN) return result;
    PyErr_SetObject(PyExc_StopIteration, result);
    Py_DECREF(result);
    return NULL;
}

static PyObject *small_sum_getattr(SmallSum *self, PyObject *name) {
    return coroutine_of(self) ? PyObject_GetAttr(self->coroutine, name) : NULL;
}

/* One that was never awaited drops a coroutine, so that the mistake is noticed as usual. */
static void small_sum_dealloc(SmallSum *self) {
    if (!self->is_over) {
        PyObject *type, *error, *traceback;
        PyErr_Fetch(&type, &error, &traceback);
        coroutine_of(self);
        PyErr_Restore(type, error, traceback);
    }
    Py_XDECREF(self->coroutine);
    Py_DECREF(self->shortcut);
    Py_DECREF(self->x);
    Py_DECREF(self->out);
    PyObject_Free(self);
    Py_DECREF((PyObject *)small_sum_type);
}

static PyObject *allreduce(PyObject *shortcut, PyObject *const *args, Py_ssize_t count, PyObject *names) {
    bool has_only_out = names && Py_SIZE(names) == 1 && PyTuple_GetItem(names, 0) == out_name;
    if (count != 1 || (names && !has_only_out)) return call_in_python(shortcut, args, count, names);
    SmallSum *self = PyObject_New(SmallSum, small_sum_type);
    if (!self) return NULL;
    self->shortcut = Py_NewRef(shortcut);
    self->x = Py_NewRef(args[0]);
    self->out = Py_NewRef(names ? args[1] : Py_None);
    self->coroutine = NULL;
    self->is_over = false;
    return (PyObject *)self;
}

static PyType_Slot small_sum_slots[] = {
    {Py_am_await, PyObject_SelfIter}, {Py_am_send, small_sum_send},
    {Py_tp_iter, PyObject_SelfIter},  {Py_tp_iternext, small_sum_next},
    {Py_tp_getattro, small_sum_getattr}, {Py_tp_dealloc, small_sum_dealloc}, {0}};

static PyType_Spec small_sum_spec = {"meshd.native.SmallSum", sizeof(SmallSum), 0,
                                     Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                     small_sum_slots};

PyObject *exchange_quick_allreduce(Exchange *self, PyObject *owner) {
    static PyMethodDef definition = METHOD("allreduce", allreduce, METH_FASTCALL | METH_KEYWORDS);
    if (!small_sum_type && (!(out_name = PyUnicode_InternFromString("out")) ||
                            !(step_name = PyUnicode_InternFromString("_step")) ||
                            !(small_sum_type = (PyTypeObject *)PyType_FromSpec(&small_sum_spec))))
        return NULL;
    PyObject *shortcut = Py_BuildValue("OON", self, owner, PyObject_GetAttrString(owner, "allreduce"));
    PyObject *function = shortcut ? PyCFunction_New(&definition, shortcut) : NULL;
    Py_XDECREF(shortcut);
    return function;
}
