/* One metric's points, thinned in the two ways that program/curves.py describes. */
#include "binding.h"

#include <math.h>
#include <time.h>

struct point {
    unsigned long long step;
    double value, seconds;
};

typedef struct {
    PyObject_HEAD
    Py_buffer latest; /* its gauge */
    double began_s;   /* NaN if its points have no times */
    struct point first, last, first_not_finite;
    int has_not_finite;
    struct {
        unsigned long long seen, stride;
        size_t count;
        uint64_t steps[MAX_EVEN_POINTS];
        double values[MAX_EVEN_POINTS];
    } even;
    struct {
        unsigned long long stride, left;
        bool is_open, is_high_first;
        struct point lowest, highest; /* of the open stretch */
        size_t count, limit;
        uint64_t steps[MAX_HISTORY_POINTS];
        double values[MAX_HISTORY_POINTS];
        float seconds[MAX_HISTORY_POINTS];
    } history;
} Curve;

/* NaN counts as highest, so that it stays. */
static double height(double value) { return isnan(value) ? INFINITY : value; }

static void add_even(Curve *self, struct point point) {
    if (self->even.seen++ % self->even.stride) return;
    if (self->even.count == MAX_EVEN_POINTS) {
        self->even.count /= 2;
        self->even.stride *= 2;
        for (size_t at = 0; at < self->even.count; at++) {
            self->even.steps[at] = self->even.steps[2 * at];
            self->even.values[at] = self->even.values[2 * at];
        }
    }
    self->even.steps[self->even.count] = point.step;
    self->even.values[self->even.count++] = point.value;
}

/* Among equals the first is the lowest and the last the highest, so both of two stay. */
static void compare(Curve *self, struct point point) {
    bool is_first = !self->history.is_open;
    if (is_first || height(point.value) < height(self->history.lowest.value)) {
        self->history.lowest = point;
        self->history.is_high_first = true;
    }
    if (is_first || height(point.value) >= height(self->history.highest.value)) {
        self->history.highest = point;
        self->history.is_high_first = false;
    }
    self->history.is_open = true;
}

static struct point extreme(Curve *self, bool is_later) {
    return is_later == self->history.is_high_first ? self->history.lowest : self->history.highest;
}

static void keep(Curve *self, struct point point) {
    size_t at = self->history.count++;
    self->history.steps[at] = point.step;
    self->history.values[at] = point.value;
    self->history.seconds[at] = (float)point.seconds;
}

static void merge_stretches(Curve *self) {
    const double *values = self->history.values;
    self->history.count = 0;
    for (size_t start = 0; start < self->history.limit; start += 4) {
        size_t low = start, high = start;
        for (size_t at = start + 1; at < start + 4; at++) {
            if (height(values[at]) < height(values[low])) low = at;
            if (height(values[at]) >= height(values[high])) high = at;
        }
        for (int is_later = 0; is_later < 2; is_later++) {
            size_t at = is_later == (low > high) ? low : high;
            keep(self, (struct point){self->history.steps[at], values[at], self->history.seconds[at]});
        }
    }
}

static void add_to_history(Curve *self, struct point point) {
    compare(self, point);
    if (--self->history.left) return;
    self->history.left = self->history.stride;
    if (self->history.count == self->history.limit) { /* the stretch goes on, to its new length */
        merge_stretches(self);
        self->history.stride *= 2;
        return;
    }
    keep(self, extreme(self, false));
    keep(self, extreme(self, true));
    self->history.is_open = false;
}

static bool add(Curve *self, struct point point) {
    if (!self->history.count && !self->history.is_open) self->first = point;
    if (!isfinite(point.value) && !self->has_not_finite) {
        self->first_not_finite = point;
        self->has_not_finite = true;
    }
    self->last = point;
    *(volatile double *)self->latest.buf = point.value;
    add_even(self, point);
    add_to_history(self, point);
    return isfinite(point.value);
}

static double seconds_of(Curve *self) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return isnan(self->began_s) ? 0 : (double)now.tv_sec + (double)now.tv_nsec / 1e9 - self->began_s;
}

static PyObject *curve_add(Curve *self, PyObject *const *args, Py_ssize_t count) {
    if (!check_arity(count, 2)) return NULL;
    struct point point = {as_u64(args[0]), PyFloat_AsDouble(args[1]), seconds_of(self)};
    return PyErr_Occurred() ? NULL : PyBool_FromLong(add(self, point));
}

static PyObject *curve_add_many(Curve *self, PyObject *args) {
    Py_buffer steps, values;
    if (!PyArg_ParseTuple(args, "y*y*", &steps, &values)) return NULL;
    struct point point = {.seconds = seconds_of(self)};
    for (Py_ssize_t at = 0; at + 8 <= steps.len && at + 8 <= values.len; at += 8) {
        memcpy(&point.step, (char *)steps.buf + at, 8);
        memcpy(&point.value, (char *)values.buf + at, 8);
        add(self, point);
    }
    PyBuffer_Release(&steps);
    PyBuffer_Release(&values);
    return Py_NewRef(Py_None);
}

#define FIELDS(point) (point).step, (point).value, (point).seconds
#define PLACES(point) &(point).step, &(point).value, &(point).seconds
#define COLUMN(of, name) (const char *)self->of.name, (Py_ssize_t)(self->of.count * sizeof *self->of.name)

static PyObject *curve_save(Curve *self, PyObject *unused) {
    struct point earlier = extreme(self, false), later = extreme(self, true);
    return Py_BuildValue("(y#y#KK)(y#y#y#KK)i((Kdd)(Kdd))(Kdd)(Kdd)i(Kdd)", COLUMN(even, steps),
                         COLUMN(even, values), self->even.seen, self->even.stride,
                         COLUMN(history, steps), COLUMN(history, values), COLUMN(history, seconds),
                         self->history.stride, self->history.left, self->history.is_open,
                         FIELDS(earlier), FIELDS(later), FIELDS(self->first), FIELDS(self->last),
                         self->has_not_finite, FIELDS(self->first_not_finite));
}

static PyObject *refuse(void) {
    PyErr_SetString(PyExc_ValueError, "a saved curve is damaged");
    return NULL;
}

static PyObject *curve_restore_even(Curve *self, PyObject *args) {
    const char *steps, *values;
    Py_ssize_t steps_bytes, values_bytes;
    unsigned long long seen, stride;
    if (!PyArg_ParseTuple(args, "y#y#KK", &steps, &steps_bytes, &values, &values_bytes, &seen, &stride))
        return NULL;
    if (steps_bytes != values_bytes || steps_bytes > 8 * MAX_EVEN_POINTS || !stride) return refuse();
    memcpy(self->even.steps, steps, (size_t)steps_bytes);
    memcpy(self->even.values, values, (size_t)values_bytes);
    self->even.count = (size_t)steps_bytes / 8;
    self->even.seen = seen;
    self->even.stride = stride;
    return Py_NewRef(Py_None);
}

static PyObject *curve_restore_history(Curve *self, PyObject *args) {
    const char *steps, *values, *seconds;
    Py_ssize_t bytes[3];
    int is_open;
    struct point earlier, later;
    if (!PyArg_ParseTuple(args, "(y#y#y#KK)p((Kdd)(Kdd))(Kdd)(Kdd)p(Kdd)", &steps, bytes, &values,
                          bytes + 1, &seconds, bytes + 2, &self->history.stride, &self->history.left,
                          &is_open, PLACES(earlier), PLACES(later), PLACES(self->first),
                          PLACES(self->last), &self->has_not_finite, PLACES(self->first_not_finite)))
        return NULL;
    size_t count = (size_t)bytes[0] / 8;
    if (bytes[0] % 16 || bytes[1] != bytes[0] || bytes[2] != bytes[0] / 2 || count > self->history.limit)
        return refuse();
    memcpy(self->history.steps, steps, 8 * count);
    memcpy(self->history.values, values, 8 * count);
    memcpy(self->history.seconds, seconds, 4 * count);
    self->history.count = count;
    if (is_open) {
        compare(self, earlier);
        compare(self, later);
    }
    *(volatile double *)self->latest.buf = self->last.value;
    return Py_NewRef(Py_None);
}

static PyObject *curve_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Curve *self = (Curve *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    unsigned limit;
    if (PyArg_ParseTuple(args, "w*dI", &self->latest, &self->began_s, &limit)) {
        self->even.stride = 1;
        self->history.stride = self->history.left = 2;
        self->history.limit = limit;
        if (self->latest.len == 8 && limit && limit % 4 == 0 && limit <= MAX_HISTORY_POINTS)
            return (PyObject *)self;
        PyErr_SetString(PyExc_ValueError, "a curve needs one gauge, and a limit in fours");
    }
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void curve_dealloc(Curve *self) {
    PyBuffer_Release(&self->latest);
    free_object(self);
}

static PyMethodDef methods[] = {
    METHOD("add", curve_add, METH_FASTCALL),
    METHOD("add_many", curve_add_many, METH_VARARGS),
    METHOD("save", curve_save, METH_NOARGS),
    METHOD("restore_even", curve_restore_even, METH_VARARGS),
    METHOD("restore_history", curve_restore_history, METH_VARARGS),
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, curve_new}, {Py_tp_dealloc, curve_dealloc}, {Py_tp_methods, methods}, {0}};

PyType_Spec curve_spec = {"meshd.native.Curve", sizeof(Curve), 0, Py_TPFLAGS_DEFAULT, slots};
