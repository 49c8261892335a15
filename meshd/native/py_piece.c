#include "py_piece.h"

#include "py_array.h"
#include "py_endpoint.h"

void copy_runs(unsigned char *packed, size_t bytes, intptr_t address, const struct run *runs,
               size_t count, int64_t extent, bool unpacks) {
    for (; bytes && count; address += extent)
        for (size_t i = 0; bytes && i < count; i++) {
            unsigned char *spread = (unsigned char *)(address + runs[i].offset);
            size_t length = (size_t)runs[i].bytes < bytes ? (size_t)runs[i].bytes : bytes;
            memmove(unpacks ? spread : packed, unpacks ? packed : spread, length);
            packed += length, bytes -= length;
        }
}

/* Its datatype keeps it. */
static PyObject *layout_of(PyObject *datatype) {
    static PyObject *state_name, *layout_name;
    if (!state_name) state_name = PyUnicode_InternFromString("_mpi");
    if (!layout_name) layout_name = PyUnicode_InternFromString("layout");
    PyObject *state = PyObject_GetAttr(datatype, state_name);
    PyObject *layout = state ? PyObject_GetAttr(state, layout_name) : NULL;
    if (!layout) PyErr_Clear();
    Py_XDECREF(state);
    Py_XDECREF(layout);
    return layout && PyBytes_CheckExact(layout) ? layout : NULL;
}

static bool lay_out(struct piece *piece, PyObject *given_count, PyObject *datatype) {
    PyObject *holder = layout_of(datatype);
    if (!holder) return false;
    const struct layout *layout = (const struct layout *)PyBytes_AsString(holder);
    int64_t own = (int64_t)piece->bytes;
    int64_t count = given_count ? as_small_number(given_count) : own / layout->extent;
    if (count < 0 || (!given_count && own % layout->extent)) return false;
    int64_t end = layout->true_ub + (count - 1) * layout->extent;
    bool is_inside = !count || (layout->true_lb >= 0 && end <= own) ||
                     array_is_part_of_one_with(piece->array, layout->true_lb, end);
    piece->bytes = (size_t)(count * layout->bytes);
    piece->marks = (uint64_t)layout->marks | (layout->is_basic ? piece->marks & MARKED_AS_ROWS : 0);
    if (layout->run_count)
        piece->layout_holder = holder, piece->layout = layout;
    else
        piece->data += layout->true_lb;
    return is_inside;
}

bool piece_of(PyObject *spec, bool writable, struct piece *piece) {
    PyObject *items[3] = {spec};
    bool is_list = PyList_CheckExact(spec), has_items = is_list || PyTuple_CheckExact(spec);
    Py_ssize_t length = has_items ? Py_SIZE(spec) : 1;
    if (has_items && length != 2 && length != 3) return false;
    for (Py_ssize_t i = 0; has_items && i < length; i++)
        items[i] = is_list ? PyList_GetItem(spec, i) : PyTuple_GetItem(spec, i);

    struct array array;
    if (!array_borrow(items[0], writable, &array)) return false;
    array_return(&array);
    int long_axes = 0;
    for (int axis = 0; axis < array.ndim; axis++) long_axes += array.shape[axis] > 1;
    *piece = (struct piece){items[0], .data = array.data, .bytes = array.bytes,
                            .marks = array.dtype | (long_axes > 1 ? MARKED_AS_ROWS : 0)};
    return !has_items || lay_out(piece, length == 3 ? items[1] : NULL, items[length - 1]);
}
