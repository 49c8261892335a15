/* A compiled program, loaded: the runtime's side of include/meshd.h.
 *
 * Steps and their rounds run here without Python. Whatever is rare or slow goes to `host`, a Python
 * object, and if that raises, the program's function is left by a longjmp. */
#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>

#include "binding.h"
#include "include/meshd.h"
#include "round.h"

#define MAX_NAMES 64
#define NAME_BYTES 72
#define MAX_POINTS 8192 /* of metrics, between two hand-overs */

struct names {
    uint32_t count;
    struct {
        char text[NAME_BYTES];
        Py_ssize_t index;
    } known[MAX_NAMES];
};

struct point {
    uint64_t metric, step;
    double value;
};

typedef struct {
    PyObject_HEAD
    meshd_ctx ctx;
    int library_fd; /* dlopen knows a library by its path, so this stays open while it is loaded */
    void *library;
    PyObject *host;     /* borrowed, for the length of a call */
    PyObject *exchange; /* a native one, or NULL if the host takes the collectives */
    Py_buffer step_word, counters;
    jmp_buf *escape;
    bool finished, may_wait;
    struct names metric_names, counter_names;
    size_t point_count;
    struct point points[MAX_POINTS];
} Compiled;

_Static_assert(GATHER == 3 && BROADCAST == 4 && BARRIER == 5, "meshd.h spells these as numbers");

static Compiled *self_of(meshd_ctx *ctx) {
    return (Compiled *)((char *)ctx - offsetof(Compiled, ctx));
}

static _Noreturn void leave(Compiled *self) { longjmp(*self->escape, 1); }

static PyObject *or_leave(Compiled *self, PyObject *answer) {
    if (!answer) leave(self);
    return answer;
}

#define ASK(self, ...) or_leave(self, PyObject_CallMethod((self)->host, __VA_ARGS__))
#define TELL(self, ...) Py_DecRef(ASK(self, __VA_ARGS__))

static Py_ssize_t as_index(PyObject *answer) {
    Py_ssize_t number = PyLong_AsSsize_t(answer);
    Py_DECREF(answer);
    return number;
}

static void *array(meshd_ctx *ctx, const char *name, int type, size_t count, int64_t place) {
    return (void *)as_index(
        ASK(self_of(ctx), "array", "siKL", name, type, (unsigned long long)count, (long long)place));
}

static double setting(meshd_ctx *ctx, const char *key) {
    PyObject *answer = ASK(self_of(ctx), "setting", "s", key);
    double value = PyFloat_AsDouble(answer);
    Py_DECREF(answer);
    return value;
}

static void collective(meshd_ctx *ctx, int op, uint32_t root, int type, const void *in, void *out,
                       size_t count) {
    Compiled *self = self_of(ctx);
    bool sound = op >= 0 && op <= BARRIER && root < ctx->size && fold_for(SUM, (uint16_t)type);
    if (!sound || !self->may_wait) {
        PyErr_SetString(PyExc_ValueError, sound ? "collectives belong in init and step"
                                                : "a collective has a wrong op, root or type");
        leave(self);
    }
    if (!self->exchange) {
        TELL(self, "collective", "iIiKKKK", op, root, type, (unsigned long long)(uintptr_t)in,
             (unsigned long long)(uintptr_t)out, (unsigned long long)count,
             (unsigned long long)ctx->step);
        return;
    }
    struct call call = {(uint16_t)op, (uint16_t)root, (uint16_t)type, ctx->step, in, out, count};
    for (enum outcome outcome = exchange_call(self->exchange, &call); outcome != DONE;
         outcome = exchange_call(self->exchange, NULL))
        TELL(self, "held_up", "i", outcome);
}

static Py_ssize_t index_of(Compiled *self, struct names *names, const char *kind, const char *name) {
    for (uint32_t i = 0; i < names->count; i++)
        if (strcmp(names->known[i].text, name) == 0) return names->known[i].index;
    Py_ssize_t index = as_index(ASK(self, kind, "s", name));
    if (names->count < MAX_NAMES && strlen(name) < NAME_BYTES) {
        strcpy(names->known[names->count].text, name);
        names->known[names->count++].index = index;
    }
    return index;
}

static PyObject *hand_over_points(Compiled *self) {
    Py_ssize_t bytes = (Py_ssize_t)(self->point_count * sizeof(struct point));
    self->point_count = 0;
    return PyObject_CallMethod(self->host, "record", "y#", (const char *)self->points, bytes);
}

static void metric(meshd_ctx *ctx, const char *name, double value) {
    Compiled *self = self_of(ctx);
    Py_ssize_t index = index_of(self, &self->metric_names, "metric_index", name);
    self->points[self->point_count++] = (struct point){(uint64_t)index, ctx->step, value};
    if (self->point_count == MAX_POINTS) Py_DecRef(or_leave(self, hand_over_points(self)));
}

static void count(meshd_ctx *ctx, const char *name, uint64_t n) {
    Compiled *self = self_of(ctx);
    ((uint64_t *)self->counters.buf)[index_of(self, &self->counter_names, "counter_index", name)] += n;
}

static void finish(meshd_ctx *ctx) {
    self_of(ctx)->finished = true;
    TELL(self_of(ctx), "finish", NULL);
}

static void refuse(meshd_ctx *ctx, const char *message) { TELL(self_of(ctx), "refuse", "y", message); }

static const struct meshd_calls CALLS = {array, setting, collective, metric, count, finish, refuse};

static PyObject *compiled_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    Compiled *self = (Compiled *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    PyObject *exchange;
    self->library_fd = -1;
    if (!PyArg_ParseTuple(args, "iIIOw*w*", &self->library_fd, &self->ctx.rank, &self->ctx.size,
                          &exchange, &self->step_word, &self->counters)) {
        Py_DECREF((PyObject *)self);
        return NULL;
    }
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", self->library_fd);
    self->ctx.calls = &CALLS;
    self->exchange = is_exchange(exchange) ? Py_NewRef(exchange) : NULL;
    if ((self->library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) return (PyObject *)self;
    PyErr_SetString(PyExc_OSError, dlerror());
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void compiled_dealloc(Compiled *self) {
    if (self->library) dlclose(self->library);
    if (self->library_fd >= 0) close(self->library_fd);
    Py_XDECREF(self->exchange);
    PyBuffer_Release(&self->step_word);
    PyBuffer_Release(&self->counters);
    free_object(self);
}

static uint32_t run(Compiled *self, const char *name, uint64_t first, uint64_t second) {
    meshd_ctx *ctx = &self->ctx;
    void *function = dlsym(self->library, name);
    if (strcmp(name, "task") == 0)
        return ((uint32_t (*)(meshd_ctx *, uint32_t, uint32_t))function)(ctx, (uint32_t)first,
                                                                         (uint32_t)second);
    void (*plain)(meshd_ctx *) = (void (*)(meshd_ctx *))function;
    if (strcmp(name, "step") != 0) {
        plain(ctx);
        return 0;
    }
    volatile uint64_t *step_word = self->step_word.buf, *steps_counter = self->counters.buf;
    while (ctx->step < first && !self->finished) {
        plain(ctx);
        *step_word = ++ctx->step;
        ++*steps_counter;
    }
    return 0;
}

static PyObject *compiled_call(Compiled *self, PyObject *args) {
    PyObject *host;
    const char *name;
    unsigned long long first = 0, second = 0;
    if (!PyArg_ParseTuple(args, "Os|KK", &host, &name, &first, &second)) return NULL;

    /* A task may come while a step is parked further up, so each call puts back what it found. */
    jmp_buf escape, *const outer_escape = self->escape;
    const bool outer_may_wait = self->may_wait;
    self->host = host;
    self->escape = &escape;
    self->may_wait = strcmp(name, "step") == 0 || strcmp(name, "init") == 0;
    self->ctx.step = *(uint64_t *)self->step_word.buf;
    self->finished = false;
    PyObject *volatile result = NULL;
    if (setjmp(escape) == 0) {
        uint32_t number = run(self, name, first, second);
        if (self->point_count) Py_DecRef(or_leave(self, hand_over_points(self)));
        result = PyLong_FromUnsignedLong(number);
    }
    self->escape = outer_escape;
    self->may_wait = outer_may_wait;
    return result;
}

static PyMethodDef compiled_methods[] = {METHOD("call", compiled_call, METH_VARARGS), {0}};

static PyType_Slot compiled_slots[] = {{Py_tp_new, compiled_new},
                                       {Py_tp_dealloc, compiled_dealloc},
                                       {Py_tp_methods, compiled_methods},
                                       {0}};

PyType_Spec compiled_spec = {"meshd.native.Compiled", sizeof(Compiled), 0, Py_TPFLAGS_DEFAULT,
                             compiled_slots};
