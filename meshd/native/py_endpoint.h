/* A script's end of the rounds and channels, which py_endpoint.c and py_shortcuts.c share.
 *
 * A script has many requests open at once, so matching them with messages is left to Python. Here
 * each peer has at most one send and one receive under way, and no letter is ever admitted.
 * Everything but `wait` keeps the GIL, and `wait` reads only shared counters,
 * so any thread may call. */
#pragma once

#include "py_piece.h"
#include "round.h"
#include "transfer.h"

/* A script's message is a flat run of bytes. Its label's `step` carries Python's *marks*, of which
 * the shortcuts know these. */
#define MARKED_DTYPE 0xffffu
#define MARKED_AS_ROWS 0x10000u /* it has several dimensions, in C's order */

struct traffic {
    struct transfer send; /* its `to` is NOBODY while none is under way */
    PyObject *sent_from, *received_into;
};

#define MAX_DEFERRED 64

/* In a small sum by messages among a few ranks, each sends its whole array to all the others. */
#define MAX_SUMMED_BY_ALL_BYTES (32u << 10) /* that one rank sends */
#define MAX_SUMMED_BY_ALL_RANKS 8
static inline bool is_summed_by_all(long ranks, size_t bytes) {
    return ranks <= MAX_SUMMED_BY_ALL_RANKS && (size_t)ranks * bytes <= MAX_SUMMED_BY_ALL_BYTES;
}

/* A non-blocking receive that a shortcut has taken on. It holds references to its piece's objects. */
struct deferred {
    PyObject *task; /* gets `done`, `tag` and `size` */
    uint64_t context;
    long tag;
    uint32_t source;
    struct piece piece;
};

typedef struct {
    PyObject_HEAD
    struct member member;
    struct held_pages held;
    PyObject *node_holder;
    struct node *node;
    Py_buffer gauge; /* where others read `calls` */
    unsigned long long calls;
    struct traffic *traffic; /* by rank */

    struct collective collective;
    PyObject *collective_in, *collective_out;
    int round_outcome; /* TIMED_OUT while the collective is under way */

    char is_quiet; /* Python has nothing under way and nothing put by, so shortcuts are safe */
    struct deferred deferred[MAX_DEFERRED]; /* oldest first */
    int deferred_count;
    uint64_t looked_at;
    _Atomic uint64_t pokes;
} Endpoint;

static inline void endpoint_count_call(Endpoint *self) {
    *(volatile uint64_t *)self->gauge.buf = ++self->calls;
}

static inline struct label script_label(uint64_t context, uint64_t tag, uint64_t marks) {
    return (struct label){.step = marks, .context = context, .tag = tag, .dtype = 1, .ndim = 1};
}

/* Takes references to `in` and `out`, which own the memory. */
void endpoint_begin_round(Endpoint *, struct collective, PyObject *in, PyObject *out);
void endpoint_act_on_rounds(Endpoint *);
/* The letter that has been opened and not accepted, or NULL. */
struct letter *endpoint_open_letter(Endpoint *, uint32_t source);
/* Takes in what has come of an accepted letter. Returns whether that was all of it. */
bool endpoint_fill_letter(Endpoint *, uint32_t source);

/* In py_shortcuts.c. */
PyObject *endpoint_swap(Endpoint *, PyObject *const *args, Py_ssize_t count);
PyObject *endpoint_defer(Endpoint *, PyObject *const *args, Py_ssize_t count);
PyObject *endpoint_serve_deferred(Endpoint *, PyObject *task);
PyObject *endpoint_hand_over(Endpoint *, PyObject *unused);
PyObject *endpoint_reduce_among(Endpoint *, PyObject *const *args, Py_ssize_t count);
PyObject *endpoint_reduce(Endpoint *, PyObject *const *args, Py_ssize_t count);
PyObject *endpoint_send_bytes(Endpoint *, PyObject *const *args, Py_ssize_t count);
PyObject *endpoint_receive_bytes(Endpoint *, PyObject *const *args, Py_ssize_t count);
