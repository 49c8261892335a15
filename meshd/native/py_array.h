/* A numpy array's memory, dtype and shape. Asking for a buffer would cost a fifth of a round. */
#pragma once

#include "binding.h"

struct array {
    PyObject *holder; /* keeps it alive */
    unsigned char *data;
    size_t bytes;
    uint16_t dtype;
    int ndim;
    Py_intptr_t shape[64]; /* a copy, since Python code may reshape the array while we hold it */
};

/* False, with no exception, unless it is an ndarray of aligned numbers in C's order and ours.
 * A subclass is none: it may mean more than its memory holds, as a masked array does. */
bool array_borrow(PyObject *, bool writable, struct array *);
void array_return(struct array *);
/* An empty ndarray with this one's shape and dtype, made much faster than through Python. */
PyObject *array_new_like(PyObject *model);
/* Whether these bytes, counted from an ndarray's first, lie in the array that it is a view of. */
bool array_is_part_of_one_with(PyObject *, int64_t start, int64_t end);

static inline bool arrays_overlap(const struct array *a, const struct array *b) {
    return (uintptr_t)a->data < (uintptr_t)b->data + b->bytes &&
           (uintptr_t)b->data < (uintptr_t)a->data + a->bytes;
}
