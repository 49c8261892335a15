#include "binding.h"
#include "fold.h"
#include "include/meshd.h"
#include "py_array.h"
#include "py_endpoint.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#define FLUSH_BITS 0x8040u /* MXCSR: flush to zero, and denormals are zero */
static uint64_t get_float_mode(void) { return _mm_getcsr(); }
static void set_float_mode(uint64_t mode) { _mm_setcsr((unsigned)mode); }
#elif defined(__aarch64__)
#define FLUSH_BITS (1u << 24) /* FPCR.FZ covers both inputs and results */
static uint64_t get_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}
static void set_float_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode)); }
#else
#error "meshd runs on x86-64 and 64-bit Arm"
#endif

#define WARP_LANES MESHD_LANES

static PyObject *flush_subnormals(PyObject *module, PyObject *on) {
    uint64_t mode = get_float_mode();
    set_float_mode(on == Py_True ? mode | FLUSH_BITS : mode & ~(uint64_t)FLUSH_BITS);
    return PyBool_FromLong((mode & FLUSH_BITS) != 0);
}

static float warp_sum(const char *values) {
    float lanes[WARP_LANES];
    memcpy(lanes, values, sizeof lanes);
    return meshd_warp_sum(lanes);
}

static PyObject *warp_sums(PyObject *module, PyObject *args) {
    Py_buffer in, out;
    if (!PyArg_ParseTuple(args, "y*w*", &in, &out)) return NULL;
    bool fit = in.len == out.len * WARP_LANES && out.len % (Py_ssize_t)sizeof(float) == 0;
    for (Py_ssize_t at = 0; fit && at < out.len; at += (Py_ssize_t)sizeof(float)) {
        float sum = warp_sum((const char *)in.buf + at * WARP_LANES);
        memcpy((char *)out.buf + at, &sum, sizeof sum);
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    if (!fit) return PyErr_Format(PyExc_ValueError, "need %d floats for each sum", WARP_LANES);
    Py_RETURN_NONE;
}

static PyObject *fold_into(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    uint32_t operation;
    struct array total = {0}, part = {0};
    if (!check_arity(count, 3) || !as_u32(args[0], &operation)) return NULL;
    bool alike = array_borrow(args[1], true, &total) && array_borrow(args[2], false, &part) &&
                 total.dtype == part.dtype && total.bytes == part.bytes;
    fold_fn *fold = alike ? fold_for(operation, total.dtype) : NULL;
    if (fold) fold(total.data, total.data, part.data, total.bytes);
    array_return(&total);
    array_return(&part);
    return PyBool_FromLong(fold != NULL);
}

static PyObject *py_page_bytes(PyObject *module, PyObject *tuple) {
    struct geometry geometry;
    if (!as_geometry(tuple, &geometry)) return NULL;
    return tuple_of((uint64_t[]){page_bytes(geometry), page_span_bytes(geometry)}, 2);
}

#define RING_BYTES sizeof(struct ring)
#define DOOR_BYTES sizeof(struct door)
#define NAMED(constant) {#constant, (long)(constant)}
static const struct {
    const char *name;
    long value;
} CONSTANTS[] = {
    NAMED(RING_BYTES), NAMED(RING_ENTRIES), NAMED(NO_LIMIT), NAMED(MAX_NODES), NAMED(WARP_LANES),
    NAMED(DONE), NAMED(TIMED_OUT), NAMED(CLOSED), NAMED(MISMATCH), NAMED(UNFIT),
    NAMED(FILLED), NAMED(RELEASED), NAMED(FOLDED), NAMED(FOUND),
    NAMED(GRANT_OVER), NAMED(MAY_STEP), NAMED(HELD),
    NAMED(SUM), NAMED(MIN), NAMED(MAX), NAMED(GATHER), NAMED(BROADCAST), NAMED(BARRIER),
    NAMED(UNFOLDED), NAMED(STAMP_ONLY), NAMED(DOOR_BYTES),
    NAMED(MAX_EVEN_POINTS), NAMED(MAX_HISTORY_POINTS),
    NAMED(MARKED_DTYPE), NAMED(MARKED_AS_ROWS),
    NAMED(MAX_SUMMED_BY_ALL_BYTES), NAMED(MAX_SUMMED_BY_ALL_RANKS),
};

static int add_names(PyObject *module) {
    PyType_Spec *specs[] = {&publisher_spec, &node_spec, &exchange_spec, &relay_spec,
                            &compiled_spec, &endpoint_spec, &memory_spec, &curve_spec};
    for (size_t i = 0; i < sizeof specs / sizeof *specs; i++) {
        PyObject *type = PyType_FromSpec(specs[i]);
        int error = !type || PyModule_AddType(module, (PyTypeObject *)type) < 0;
        Py_XDECREF(type);
        if (error) return -1;
    }
    for (size_t i = 0; i < sizeof CONSTANTS / sizeof *CONSTANTS; i++)
        if (PyModule_AddIntConstant(module, CONSTANTS[i].name, CONSTANTS[i].value) < 0) return -1;
    PyMethodDef *tables[] = {system_functions, memory_functions, process_functions, stack_functions};
    for (size_t i = 0; i < sizeof tables / sizeof *tables; i++)
        if (PyModule_AddFunctions(module, tables[i]) < 0) return -1;
    return 0;
}

static PyMethodDef functions[] = {
    METHOD("flush_subnormals", flush_subnormals, METH_O),
    METHOD("warp_sums", warp_sums, METH_VARARGS),
    METHOD("fold_into", fold_into, METH_FASTCALL),
    METHOD("page_bytes", py_page_bytes, METH_O),
    METHOD("sum_of_rows", py_sum_of_rows, METH_VARARGS),
    {0},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, add_names}, {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "meshd.native._core",
                                 .m_methods = functions, .m_slots = slots};

PyMODINIT_FUNC PyInit__core(void) { return PyModuleDef_Init(&definition); }
