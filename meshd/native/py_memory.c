/* Memory by its address, for scripts: MPI's datatypes and PyTorch's tensors describe it that way. */
#include "fold.h"
#include "py_piece.h"

static PyObject *address_of(PyObject *module, PyObject *object) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(object, &buffer, PyBUF_STRIDES) < 0) return NULL;
    void *address = buffer.buf;
    PyBuffer_Release(&buffer);
    return PyLong_FromVoidPtr(address);
}

/* Python lets only C classes export a buffer before 3.12, so MPI.buffer derives from this one. */
typedef struct {
    PyObject_HEAD
    PyObject *owner;
    void *address;
    Py_ssize_t bytes;
    int readonly;
} Memory;

static PyObject *memory_point_at(Memory *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 4)) return NULL;
    PyObject *before = self->owner;
    self->owner = Py_NewRef(args[0]);
    self->address = (void *)(uintptr_t)as_u64(args[1]);
    self->bytes = (Py_ssize_t)as_u64(args[2]);
    self->readonly = args[3] == Py_True;
    Py_XDECREF(before);
    return Py_NewRef((PyObject *)self);
}

static int memory_get_buffer(Memory *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->address, self->bytes, self->readonly, flags);
}

static void memory_dealloc(Memory *self) {
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    Py_XDECREF(self->owner);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyMethodDef memory_methods[] = {METHOD("_point_at", memory_point_at, METH_FASTCALL), {0}};

static PyType_Slot memory_slots[] = {{Py_tp_new, PyType_GenericNew},
                                     {Py_tp_dealloc, memory_dealloc},
                                     {Py_tp_methods, memory_methods},
                                     {Py_bf_getbuffer, memory_get_buffer},
                                     {0}};

PyType_Spec memory_spec = {"meshd.native.Memory", sizeof(Memory), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, memory_slots};

static PyObject *py_copy_runs(PyObject *module, PyObject *args) {
    Py_buffer packed, runs;
    long long address, extent;
    int unpacks;
    if (!PyArg_ParseTuple(args, "y*Ly*Lp", &packed, &address, &runs, &extent, &unpacks)) return NULL;
    copy_runs(packed.buf, (size_t)packed.len, (intptr_t)address, runs.buf,
              (size_t)runs.len / sizeof(struct run), extent, unpacks);
    PyBuffer_Release(&packed);
    PyBuffer_Release(&runs);
    Py_RETURN_NONE;
}

static PyObject *fold_bytes(PyObject *module, PyObject *args) {
    Py_buffer left, right;
    unsigned operation, dtype;
    if (!PyArg_ParseTuple(args, "IIy*w*", &operation, &dtype, &left, &right)) return NULL;
    fold_fn *fold = left.len == right.len ? fold_for(operation, (uint16_t)dtype) : NULL;
    if (fold) fold(right.buf, left.buf, right.buf, (size_t)right.len);
    PyBuffer_Release(&left);
    PyBuffer_Release(&right);
    return PyBool_FromLong(fold != NULL);
}

PyMethodDef memory_functions[] = {
    METHOD("address_of", address_of, METH_O),
    METHOD("copy_runs", py_copy_runs, METH_VARARGS),
    METHOD("fold_bytes", fold_bytes, METH_VARARGS),
    {0},
};
