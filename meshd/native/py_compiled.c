/* A compiled program, loaded: the runtime's side of include/meshd.h.
 *
 * Steps and their rounds run here without Python. Whatever is rare or slow goes to `host`, a Python
 * object, and if that raises, the program's function is left by a longjmp. */
#include <dlfcn.h>
#include <setjmp.h>
#include <stdio.h>

#include "include/meshd.h"
#include "py_exchange.h"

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
    struct node *node;  /* likewise. It says whether the next step may begin */
    Exchange *exchange; /* a native one, or NULL if the host takes the collectives and messages */
    Py_buffer step_word, counters;
    jmp_buf *escape;
    bool has_steps, may_wait;
    bool is_last_step; /* of this call: the program has finished, or the host has records to send */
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

#define ADDRESS(pointer) ((unsigned long long)(uintptr_t)(pointer))

static void check_call(Compiled *self, bool sound) {
    if (sound && self->may_wait) return;
    PyErr_SetString(PyExc_ValueError, sound ? "collectives and messages belong in init and step"
                                            : "a collective or message has a wrong op, root or type");
    leave(self);
}

/* The host has no other way to know the step, or which call a deadlock is in. */
static void tell_place(Compiled *self) {
    meshd_ctx *ctx = &self->ctx;
    TELL(self, "at", "yiK", ctx->file ? ctx->file : "", ctx->line, (unsigned long long)ctx->step);
}

static void collective(meshd_ctx *ctx, int op, uint32_t root, int type, const void *in, void *out,
                       size_t count) {
    Compiled *self = self_of(ctx);
    check_call(self, op >= 0 && op <= BARRIER && root < ctx->size && fold_for(SUM, (uint16_t)type));
    if (!self->exchange) {
        tell_place(self);
        TELL(self, "collective", "iIiKKK", op, root, type, ADDRESS(in), ADDRESS(out),
             (unsigned long long)count);
        return;
    }
    struct call call = {(uint16_t)op, (uint16_t)root, (uint16_t)type, ctx->step, in, out, count};
    for (enum outcome outcome = exchange_call(self->exchange, &call); outcome != DONE;
         outcome = exchange_call(self->exchange, NULL)) {
        tell_place(self);
        TELL(self, "held_up_in_round", "i", outcome);
    }
}

static size_t run_transfer(Compiled *self, int type, int64_t tag, int64_t to, int64_t source,
                           void *into, size_t room) {
    Exchange *exchange = self->exchange;
    size_t count = 0;
    exchange->busy = IN_TRANSFER;
    for (enum outcome outcome;
         (outcome = transfer_run(&exchange->legs->transfer, exchange->bound_ns, &(int64_t){0})) != DONE;) {
        if (outcome != FOUND) {
            tell_place(self);
            TELL(self, "held_up_in_transfer", "LLL", (long long)to, (long long)source, (long long)tag);
            continue;
        }
        struct letter *letter = transfer_found(&exchange->legs->transfer);
        count = letter->bytes / (letter->label.dtype & 0xffu);
        if (letter->label.dtype != type || count > room) {
            tell_place(self);
            TELL(self, "refuse_misfit", "LiKiK", (long long)source, letter->label.dtype,
                 (unsigned long long)count, type, (unsigned long long)room);
        }
        transfer_accept(&exchange->legs->transfer, into);
    }
    exchange->busy = IDLE;
    return count;
}

static size_t transfer(meshd_ctx *ctx, int type, int64_t tag, int64_t to, const void *values,
                       size_t count, int64_t source, void *into, size_t room) {
    Compiled *self = self_of(ctx);
    check_call(self, fold_for(SUM, (uint16_t)type));
    uint64_t item_bytes = (uint64_t)type & 0xffu;
    bool overlaps = ADDRESS(values) < ADDRESS(into) + room * item_bytes &&
                    ADDRESS(into) < ADDRESS(values) + count * item_bytes;
    bool in_range = to >= MESHD_NOBODY && to < ctx->size && source >= MESHD_NOBODY && source < ctx->size;
    if (self->exchange && self->has_steps && in_range && tag >= 0 && !overlaps) {
        struct transfer *it = &self->exchange->legs->transfer;
        it->next = NULL;
        it->envelope.label = (struct label){.step = ctx->step, .tag = (uint64_t)tag,
                                            .phase = (uint16_t)self->exchange->phase,
                                            .dtype = (uint16_t)type, .ndim = 1};
        it->envelope.shape[0] = count;
        it->to = (uint32_t)to;
        it->source = (uint32_t)source;
        it->payload = values;
        if (transfer_begin(it) == 0) return run_transfer(self, type, tag, to, source, into, room);
    }
    tell_place(self); /* the host copes with it, or says what is wrong */
    return (size_t)as_index(ASK(self, "transfer", "iLLKKLKK", type, (long long)tag, (long long)to,
                                ADDRESS(values), (unsigned long long)count, (long long)source,
                                ADDRESS(into), (unsigned long long)room));
}

static size_t uneven(meshd_ctx *ctx, const char *name, int64_t root_or_op, int type, const void *in,
                     const size_t *counts, void *into, size_t room, size_t *received) {
    Compiled *self = self_of(ctx);
    check_call(self, fold_for(SUM, (uint16_t)type));
    tell_place(self);
    return (size_t)as_index(ASK(self, "uneven", "sLiKKKKK", name, (long long)root_or_op, type,
                                ADDRESS(in), ADDRESS(counts), ADDRESS(into),
                                (unsigned long long)room, ADDRESS(received)));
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
    self_of(ctx)->is_last_step = true;
    TELL(self_of(ctx), "finish", NULL);
}

static void refuse(meshd_ctx *ctx, const char *message) { TELL(self_of(ctx), "refuse", "y", message); }

static void push(meshd_ctx *ctx, const char *to, const void *record, size_t bytes) {
    self_of(ctx)->is_last_step = true;
    TELL(self_of(ctx), "push", "y#zK", record ? record : "", record ? (Py_ssize_t)bytes : 0, to,
         (unsigned long long)ctx->step);
}

static void result(meshd_ctx *ctx, int type, const void *values, int64_t count) {
    TELL(self_of(ctx), "result", "iKL", type, ADDRESS(values), (long long)count);
}

static const struct meshd_calls CALLS = {array,  setting,  collective, metric, count, finish,
                                         refuse, transfer, uneven,     push,   result};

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
    char path[LIBRARY_PATH_BYTES]; /* gdb opens it too, and would take /proc/self for its own */
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int)getpid(), self->library_fd);
    self->ctx.calls = &CALLS;
    self->exchange = is_exchange(exchange) ? (Exchange *)Py_NewRef(exchange) : NULL;
    if ((self->library = dlopen(path, RTLD_NOW | RTLD_LOCAL))) {
        watch_program(self->library, self->library_fd, path);
        self->has_steps = dlsym(self->library, "step");
        return (PyObject *)self;
    }
    PyErr_SetString(PyExc_OSError, dlerror());
    Py_DECREF((PyObject *)self);
    return NULL;
}

static void compiled_dealloc(Compiled *self) {
    if (self->library) dlclose(self->library);
    if (self->library_fd >= 0) close(self->library_fd);
    Py_XDECREF((PyObject *)self->exchange);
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
    if (strcmp(name, "item") == 0) {
        ((void (*)(meshd_ctx *, int64_t))function)(ctx, (int64_t)first);
        return 0;
    }
    if (strcmp(name, "consume") == 0) {
        ((void (*)(meshd_ctx *, const void *, size_t))function)(ctx, (void *)(uintptr_t)first, second);
        return 0;
    }
    void (*plain)(meshd_ctx *) = (void (*)(meshd_ctx *))function;
    if (strcmp(name, "step") != 0) {
        plain(ctx);
        return 0;
    }
    volatile uint64_t *step_word = self->step_word.buf, *steps_counter = self->counters.buf;
    struct node *node = self->node;
    do { /* our caller has begun the first */
        plain(ctx);
        *step_word = ++ctx->step;
        ++*steps_counter;
    } while (node && ctx->step < first && !self->is_last_step &&
             ring_begin_step(node, ctx->step) == MAY_STEP);
    return 0;
}

static PyObject *compiled_call(Compiled *self, PyObject *args) {
    PyObject *host, *node = Py_None;
    const char *name;
    unsigned long long first = 0, second = 0;
    if (!PyArg_ParseTuple(args, "Os|KKOI", &host, &name, &first, &second, &node, &self->ctx.slot))
        return NULL;
    self->node = node == Py_None ? NULL : node_of(node);
    if (PyErr_Occurred()) return NULL;

    /* A task may come while a step is parked further up, so each call puts back what it found. */
    jmp_buf escape, *const outer_escape = self->escape;
    const bool outer_may_wait = self->may_wait, outer_is_last_step = self->is_last_step;
    self->host = host;
    self->escape = &escape;
    self->may_wait = strcmp(name, "step") == 0 || strcmp(name, "init") == 0;
    self->ctx.step = *(uint64_t *)self->step_word.buf;
    self->is_last_step = false;
    PyObject *volatile result = NULL;
    if (setjmp(escape) == 0) {
        uint32_t number = run(self, name, first, second);
        if (self->point_count) Py_DecRef(or_leave(self, hand_over_points(self)));
        result = PyLong_FromUnsignedLong(number);
    }
    self->escape = outer_escape;
    self->may_wait = outer_may_wait;
    self->is_last_step = outer_is_last_step;
    return result;
}

static PyMethodDef compiled_methods[] = {METHOD("call", compiled_call, METH_VARARGS), {0}};

static PyType_Slot compiled_slots[] = {{Py_tp_new, compiled_new},
                                       {Py_tp_dealloc, compiled_dealloc},
                                       {Py_tp_methods, compiled_methods},
                                       {0}};

PyType_Spec compiled_spec = {"meshd.native.Compiled", sizeof(Compiled), 0, Py_TPFLAGS_DEFAULT,
                             compiled_slots};
