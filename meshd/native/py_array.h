/* A numpy array's memory, dtype and shape. Asking for a buffer would cost a fifth of a round. */
#pragma once

#include "binding.h"

struct array {
    PyObject *holder; /* keeps it alive */
    unsigned char *data;
    size_t bytes;
    uint16_t dtype;
    int ndim;
    const Py_intptr_t *shape; /* until Python code next runs */
};

/* False, with no exception, unless it is an ndarray of aligned numbers in C's order and ours. */
bool array_borrow(PyObject *, bool writable, struct array *);
void array_return(struct array *);
