#include "binding.h"

bool hold_region(PyObject *region, Py_buffer *buffer, size_t bytes, bool writable) {
    if (PyObject_GetBuffer(region, buffer, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0)
        return false;
    if ((size_t)buffer->len >= bytes && (uintptr_t)buffer->buf % LINE == 0) return true;
    PyBuffer_Release(buffer);
    PyErr_Format(PyExc_ValueError, "the region must be aligned and hold %zu bytes", bytes);
    return false;
}

bool check_header(const Py_buffer *buffer, uint32_t magic) {
    const struct header *header = buffer->buf;
    if (!header) return PyErr_Format(PyExc_ValueError, "a page is missing") != NULL;
    if (header->magic == magic && header->version == LAYOUT_VERSION) return true;
    PyErr_Format(PyExc_ValueError,
                 "the region has magic %x and layout version %u, not %x and %u; "
                 "if meshd was upgraded, restart the daemon",
                 header->magic, header->version, magic, LAYOUT_VERSION);
    return false;
}

bool hold_pages(PyObject *list, uint32_t slot_bytes, struct held_pages *held,
                struct geometry *geometry) {
    Py_ssize_t size = PyList_Size(list);
    if (size < 1 || size > (Py_ssize_t)MAX_RANKS || slot_bytes == 0 || slot_bytes % LINE) {
        PyErr_Format(PyExc_ValueError, "need a list of 1 to %u pages, and slots of whole lines",
                     MAX_RANKS);
        return false;
    }
    *geometry = (struct geometry){(uint32_t)size, slot_bytes};
    for (Py_ssize_t rank = 0; rank < size; rank++) {
        PyObject *page = PyList_GetItem(list, rank); /* None leaves its buffer NULL */
        if (page != Py_None &&
            !hold_region(page, &held->buffers[rank], page_bytes(*geometry), false))
            return false;
        held->count++;
    }
    return true;
}

void release_pages(struct held_pages *held) {
    while (held->count) PyBuffer_Release(&held->buffers[--held->count]);
}

static void let_go(void *listener) {
    PyThreadState **thread = listener;
    if (!*thread) *thread = PyEval_SaveThread();
}

void lend_gil(struct patience *patience, PyThreadState **thread) {
    patience->settle_in = let_go;
    patience->listener = thread;
}

void regain_gil(struct patience *patience, PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
    patience->settle_in = NULL;
}

bool check_arity(Py_ssize_t given, Py_ssize_t wanted) {
    if (given != wanted) PyErr_Format(PyExc_TypeError, "need %zd arguments", wanted);
    return given == wanted;
}

bool as_u32(PyObject *object, uint32_t *out) {
    long long value = PyLong_AsLongLong(object);
    if (value == -1 && PyErr_Occurred()) return false;
    if (value < 0 || value > UINT32_MAX) {
        PyErr_Format(PyExc_OverflowError, "%lld does not fit 32 unsigned bits", value);
        return false;
    }
    *out = (uint32_t)value;
    return true;
}

void free_object(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    PyObject_Free(object);
    Py_DECREF(type);
}
