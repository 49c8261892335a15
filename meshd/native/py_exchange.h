/* One member's end of the rounds and channels, which several bindings share. */
#pragma once

#include "binding.h"
#include "py_array.h"
#include "round.h"
#include "transfer.h"

/* A transfer, and the arrays that it holds. */
struct leg {
    struct transfer transfer;
    struct array in, out;
};

typedef struct {
    PyObject_HEAD
    struct member member;
    uint32_t epoch, phase;
    int64_t bound_ns;
    enum { IDLE, IN_COLLECTIVE, IN_TRANSFER } busy;
    struct collective collective;
    struct array in, out; /* the collective's */
    struct leg *legs;     /* room for one with each rank. The list under way starts at the first */
    struct held_pages held;
    enum outcome handed_over; /* unless DONE: a small sum has begun the call that `run` gets next */
} Exchange;

bool exchange_check_idle(Exchange *); /* false with an exception set */
void exchange_drop_arrays(Exchange *);
enum outcome exchange_go_on(Exchange *); /* INTERRUPTED with an exception set */
PyObject *exchange_resume(Exchange *, PyObject *unused);

/* In py_round.c. */
struct call;
bool exchange_take_arrays(Exchange *, struct call *, PyObject *x, PyObject *out); /* if they fit */
PyObject *exchange_run(Exchange *, PyObject *const *args, Py_ssize_t count);
PyObject *exchange_begin(Exchange *, PyObject *const *args, Py_ssize_t count);
PyObject *exchange_stamp(Exchange *, PyObject *rank);

/* In py_small_sum.c. */
PyObject *exchange_quick_allreduce(Exchange *, PyObject *owner);

/* In py_transfer.c. */
PyObject *exchange_transfer(Exchange *, PyObject *const *args, Py_ssize_t count);
PyObject *exchange_begin_transfer(Exchange *, PyObject *const *args, Py_ssize_t count);
PyObject *exchange_trade(Exchange *, PyObject *const *args, Py_ssize_t count);
PyObject *exchange_begin_trade(Exchange *, PyObject *const *args, Py_ssize_t count);
PyObject *exchange_found(Exchange *, PyObject *unused);
PyObject *exchange_accept(Exchange *, PyObject *out);
PyObject *exchange_letters(Exchange *, PyObject *unused);
PyObject *exchange_message_counts(Exchange *, PyObject *unused);
bool accept_if_it_fits(Exchange *); /* into `out`, if the caller gave one */

/* One collective's arguments. */
struct call {
    uint16_t operation, root, dtype;
    uint64_t step;
    const void *in;
    void *out;
    size_t count;
};
bool is_exchange(PyObject *);
/* For compiled programs, which hold their own memory. With NULL, it resumes the last call. */
enum outcome exchange_call(Exchange *, const struct call *);
