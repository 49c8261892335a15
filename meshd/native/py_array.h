/* A numpy array's memory, dtype and shape, through `__array_struct__`. That costs half of what a
 * buffer with a format does, and needs none of numpy's headers. */
#pragma once

#include "binding.h"

struct array {
    PyObject *holder; /* keeps the array alive */
    unsigned char *data;
    size_t bytes;
    uint16_t dtype;
    int ndim;
    const Py_intptr_t *shape;
};

/* False, with no exception, unless it holds aligned numbers in C's order and our byte order. */
bool array_borrow(PyObject *, bool writable, struct array *);
void array_return(struct array *);
