#include "py_array.h"

#include <stdlib.h>

#include "fold.h"

/* How an ndarray begins. numpy's macros compile these offsets and flags into every extension, so
 * they are part of its ABI, and the same in numpy 1 and 2. pyproject.toml admits no other. */
struct ndarray {
    PyObject_HEAD
    unsigned char *data;
    int ndim;
    Py_intptr_t *shape, *strides;
    PyObject *base, *dtype;
    int flags;
};
enum { C_ORDER = 0x1, ALIGNED = 0x100, WRITABLE = 0x400 };

/* Looked up late, and never imported: the daemon and many scripts have no use for numpy. */
static PyTypeObject *ndarray_type(void) {
    static PyObject *type;
    if (!type) {
        PyObject *numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
        type = numpy ? PyObject_GetAttrString(numpy, "ndarray") : NULL;
        PyErr_Clear();
    }
    return (PyTypeObject *)type;
}

/* From its `str`, such as "<f4". 0 unless it is a number in our byte order, which is little. */
static uint16_t read_code(PyObject *dtype) {
    PyObject *spelling = PyObject_GetAttrString(dtype, "str");
    const char *text = spelling ? PyUnicode_AsUTF8AndSize(spelling, NULL) : NULL;
    bool plain = text && (text[0] == '<' || text[0] == '|') && text[1] && strchr("biufc", text[1]);
    uint16_t code = plain ? (uint16_t)DTYPE(text[1], atoi(text + 2)) : 0;
    Py_XDECREF(spelling);
    PyErr_Clear();
    return code;
}

/* numpy keeps one object for each of the usual dtypes, so a few are worth remembering. */
static uint16_t code_of(PyObject *dtype) {
    enum { REMEMBERED = 8 };
    static struct {
        PyObject *dtype;
        uint16_t code;
    } known[REMEMBERED];
    static unsigned oldest;
    for (unsigned i = 0; i < REMEMBERED; i++)
        if (known[i].dtype == dtype) return known[i].code;

    uint16_t code = read_code(dtype);
    PyObject *forgotten = known[oldest].dtype;
    known[oldest].dtype = Py_NewRef(dtype);
    known[oldest].code = code;
    oldest = (oldest + 1) % REMEMBERED;
    Py_XDECREF(forgotten);
    return code;
}

bool array_borrow(PyObject *object, bool writable, struct array *array) {
    if (Py_TYPE(object) != ndarray_type()) return false;
    const struct ndarray *it = (const struct ndarray *)object;
    int wanted = C_ORDER | ALIGNED | (writable ? WRITABLE : 0);
    uint16_t dtype = code_of(it->dtype);
    if (!dtype || (it->flags & wanted) != wanted) return false;

    array->holder = Py_NewRef(object);
    array->data = it->data;
    array->dtype = dtype;
    array->ndim = it->ndim;
    array->bytes = dtype & 0xffu;
    for (int axis = 0; axis < it->ndim; axis++)
        array->bytes *= (size_t)(array->shape[axis] = it->shape[axis]);
    return true;
}

void array_return(struct array *array) { Py_CLEAR(array->holder); }

/* Entry 94 of numpy's table of C functions, in numpy 1 and 2. It takes over the dtype's reference. */
typedef PyObject *new_from_descr_fn(PyTypeObject *, PyObject *dtype, int ndim, const Py_intptr_t *shape,
                                    const Py_intptr_t *strides, void *data, int flags, PyObject *model);

static new_from_descr_fn *find_new_from_descr(void) {
    PyObject *module = PyImport_ImportModule("numpy._core._multiarray_umath");
    PyObject *capsule = module ? PyObject_GetAttrString(module, "_ARRAY_API") : NULL;
    new_from_descr_fn **table = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    Py_XDECREF(module);
    Py_XDECREF(capsule);
    return table ? table[94] : NULL;
}

PyObject *array_new_like(PyObject *model) {
    static new_from_descr_fn *make;
    const struct ndarray *like = (const struct ndarray *)model;
    if (!make && !(make = find_new_from_descr())) return NULL;
    return make(Py_TYPE(model), Py_NewRef(like->dtype), like->ndim, like->shape, NULL, NULL, 0, NULL);
}

bool array_is_part_of_one_with(PyObject *object, int64_t start, int64_t end) {
    const struct ndarray *it = (const struct ndarray *)object;
    struct array whole;
    if (!it->base || !array_borrow(it->base, false, &whole)) return false;
    array_return(&whole);
    int64_t offset = it->data - whole.data;
    return offset + start >= 0 && offset + end <= (int64_t)whole.bytes;
}
