#include "py_array.h"

#include "fold.h"

/* Version 3 of numpy's array interface protocol fixes this struct and these flags. */
struct interface {
    int two, ndim;
    char kind;
    int item_bytes, flags;
    Py_intptr_t *shape, *strides;
    void *data;
};
enum { C_ORDER = 0x1, ALIGNED = 0x100, NOT_SWAPPED = 0x200, WRITABLE = 0x400 };

static bool is_plain(const struct interface *it, bool writable) {
    int wanted = C_ORDER | ALIGNED | NOT_SWAPPED | (writable ? WRITABLE : 0);
    bool numbers = it->kind == 'f' || it->kind == 'i' || it->kind == 'u' || it->kind == 'b' ||
                   it->kind == 'c';
    return it->two == 2 && numbers && (it->flags & wanted) == wanted;
}

bool array_borrow(PyObject *object, bool writable, struct array *array) {
    static PyObject *name;
    if (!name) name = PyUnicode_InternFromString("__array_struct__");
    PyObject *capsule = name ? PyObject_GetAttr(object, name) : NULL;
    const struct interface *it = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    /* A numpy scalar, which is no sequence, lends a copy of itself. */
    if (!it || !is_plain(it, writable) || (it->ndim == 0 && !PySequence_Check(object))) {
        Py_XDECREF(capsule);
        PyErr_Clear();
        return false;
    }
    *array = (struct array){capsule, it->data, (size_t)it->item_bytes,
                            (uint16_t)DTYPE(it->kind, it->item_bytes), it->ndim, it->shape};
    for (int axis = 0; axis < it->ndim; axis++) array->bytes *= (size_t)it->shape[axis];
    return true;
}

void array_return(struct array *array) { Py_CLEAR(array->holder); }
