/* The interface of a compiled program: a folder with program.toml and program.c.
 *
 * All state lives in arrays from meshd_array. A static variable may point into them, and holds
 * nothing else: each launch starts with fresh ones. docs/guides/compiled.md has the rest. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct meshd_ctx {
    uint32_t rank, size;
    uint64_t step; /* the number of steps finished */
    const struct meshd_calls *calls;
    const char *file; /* of the last call that may wait, for the report of a deadlock */
    int line;
    uint32_t slot; /* of `job_out` and `job_payload`, for the item that `task` is given */
} meshd_ctx;

/* Define any of these. */
void launch(meshd_ctx *); /* at every launch and recovery: declares arrays, and changes no state */
void init(meshd_ctx *);   /* once for a fresh view */
void step(meshd_ctx *);   /* for each step, in lockstep on all members */
uint32_t task(meshd_ctx *, uint32_t op, uint32_t arg);
#ifdef MESHD_HAS_JOBS /* with policy = "job" */
void item(meshd_ctx *, int64_t item);
#endif
#ifdef MESHD_HAS_INBOX
void consume(meshd_ctx *, const void *record, size_t bytes);
#endif

#define MESHD_R_NONE 0u
#define MESHD_R_BAD_OP 0xffffffffu

enum meshd_type {
    MESHD_F32 = 'f' << 8 | 4, MESHD_F64 = 'f' << 8 | 8,
    MESHD_I8 = 'i' << 8 | 1, MESHD_I16 = 'i' << 8 | 2, MESHD_I32 = 'i' << 8 | 4, MESHD_I64 = 'i' << 8 | 8,
    MESHD_U8 = 'u' << 8 | 1, MESHD_U16 = 'u' << 8 | 2, MESHD_U32 = 'u' << 8 | 4, MESHD_U64 = 'u' << 8 | 8,
};
enum meshd_op { MESHD_SUM, MESHD_MIN, MESHD_MAX };

/* For an array's `place`, which is otherwise its offset in the view. */
#define MESHD_ANYWHERE (-1)
#define MESHD_LOCAL (-2) /* anywhere, and each member's own */

/* The runtime's side of the functions below. */
struct meshd_calls {
    void *(*array)(meshd_ctx *, const char *, int type, size_t count, int64_t place);
    double (*setting)(meshd_ctx *, const char *);
    void (*collective)(meshd_ctx *, int op, uint32_t root, int type, const void *, void *, size_t);
    void (*metric)(meshd_ctx *, const char *, double);
    void (*count)(meshd_ctx *, const char *, uint64_t);
    void (*finish)(meshd_ctx *);
    void (*refuse)(meshd_ctx *, const char *);
    size_t (*transfer)(meshd_ctx *, int type, int64_t tag, int64_t to, const void *, size_t count,
                       int64_t source, void *, size_t room);
    size_t (*uneven)(meshd_ctx *, const char *name, int64_t root_or_op, int type, const void *,
                     const size_t *counts, void *, size_t room, size_t *received);
    void (*push)(meshd_ctx *, const char *to, const void *, size_t bytes);
    void (*result)(meshd_ctx *, int type, const void *, int64_t count);
};

/* A named array in the view, zero when fresh. Only in `launch`. */
static inline void *meshd_array(meshd_ctx *ctx, const char *name, enum meshd_type type,
                                size_t count, int64_t place) {
    return ctx->calls->array(ctx, name, (int)type, count, place);
}

/* A setting that is a number. This is slow, so read it in `launch`. */
static inline double meshd_setting(meshd_ctx *ctx, const char *key) {
    return ctx->calls->setting(ctx, key);
}

/* Collectives, in `init` and `step`. Each waits for all ranks, and works in place. */
static inline void meshd_allreduce(meshd_ctx *ctx, enum meshd_op op, enum meshd_type type,
                                   void *values, size_t count) {
    ctx->calls->collective(ctx, (int)op, 0, (int)type, values, values, count);
}
static inline void meshd_broadcast(meshd_ctx *ctx, uint32_t root, enum meshd_type type,
                                   void *values, size_t count) {
    ctx->calls->collective(ctx, 4, root, (int)type, values, values, count);
}
/* Except that `all` is apart from `own`, with room for `count` values of each rank. */
static inline void meshd_allgather(meshd_ctx *ctx, enum meshd_type type, const void *own, void *all,
                                   size_t count) {
    ctx->calls->collective(ctx, 3, 0, (int)type, own, all, count);
}
static inline void meshd_barrier(meshd_ctx *ctx) {
    ctx->calls->collective(ctx, 5, 0, MESHD_U8, ctx, ctx, 0);
}

/* Messages, in `init` and `step`. A receive takes the oldest message with its source and tag, which
 * must be of its type and have at most `room` values, and returns how many it had. */
#define MESHD_NOBODY (-1) /* as `to` or `source` */
static inline size_t meshd_sendrecv(meshd_ctx *ctx, int64_t tag, enum meshd_type type, int64_t to,
                                    const void *values, size_t count, int64_t source, void *into,
                                    size_t room) {
    return ctx->calls->transfer(ctx, (int)type, tag, to, values, count, source, into, room);
}
static inline void meshd_send(meshd_ctx *ctx, int64_t to, int64_t tag, enum meshd_type type,
                              const void *values, size_t count) {
    meshd_sendrecv(ctx, tag, type, to, values, count, MESHD_NOBODY, NULL, 0);
}
static inline size_t meshd_recv(meshd_ctx *ctx, int64_t source, int64_t tag, enum meshd_type type,
                                void *into, size_t room) {
    return meshd_sendrecv(ctx, tag, type, MESHD_NOBODY, NULL, 0, source, into, room);
}

/* Uneven collectives. Ranks' parts lie end to end, in rank order, and `counts` and `received` have
 * their lengths. `received` may be NULL. Each returns how many values it has put in `into`. */
static inline size_t meshd_gather(meshd_ctx *ctx, uint32_t root, enum meshd_type type,
                                  const void *own, size_t count, void *into, size_t room,
                                  size_t *received) {
    return ctx->calls->uneven(ctx, "gather", root, (int)type, own, &count, into, room, received);
}
/* Only the root's `parts` and `counts` are read. */
static inline size_t meshd_scatter(meshd_ctx *ctx, uint32_t root, enum meshd_type type,
                                   const void *parts, const size_t *counts, void *into, size_t room) {
    return ctx->calls->uneven(ctx, "scatter", root, (int)type, parts, counts, into, room, NULL);
}
static inline size_t meshd_alltoall(meshd_ctx *ctx, enum meshd_type type, const void *parts,
                                    const size_t *counts, void *into, size_t room, size_t *received) {
    return ctx->calls->uneven(ctx, "alltoall", 0, (int)type, parts, counts, into, room, received);
}
/* This rank's part of what meshd_allreduce gives. The first count % size parts are one longer. */
static inline size_t meshd_reduce_scatter(meshd_ctx *ctx, enum meshd_op op, enum meshd_type type,
                                          const void *values, size_t count, void *into, size_t room) {
    return ctx->calls->uneven(ctx, "reduce_scatter", op, (int)type, values, &count, into, room, NULL);
}

/* Each call that may wait notes where it stands in your source. */
static inline meshd_ctx *meshd_at(meshd_ctx *ctx, const char *file, int line) {
    ctx->file = file;
    ctx->line = line;
    return ctx;
}
#define MESHD_HERE(ctx) meshd_at((ctx), __FILE__, __LINE__)
#define meshd_barrier(ctx) meshd_barrier(MESHD_HERE(ctx))
#define meshd_allreduce(ctx, ...) meshd_allreduce(MESHD_HERE(ctx), __VA_ARGS__)
#define meshd_broadcast(ctx, ...) meshd_broadcast(MESHD_HERE(ctx), __VA_ARGS__)
#define meshd_allgather(ctx, ...) meshd_allgather(MESHD_HERE(ctx), __VA_ARGS__)
#define meshd_sendrecv(ctx, ...) meshd_sendrecv(MESHD_HERE(ctx), __VA_ARGS__)
#define meshd_send(ctx, ...) meshd_send(MESHD_HERE(ctx), __VA_ARGS__)
#define meshd_recv(ctx, ...) meshd_recv(MESHD_HERE(ctx), __VA_ARGS__)
#define meshd_gather(ctx, ...) meshd_gather(MESHD_HERE(ctx), __VA_ARGS__)
#define meshd_scatter(ctx, ...) meshd_scatter(MESHD_HERE(ctx), __VA_ARGS__)
#define meshd_alltoall(ctx, ...) meshd_alltoall(MESHD_HERE(ctx), __VA_ARGS__)
#define meshd_reduce_scatter(ctx, ...) meshd_reduce_scatter(MESHD_HERE(ctx), __VA_ARGS__)

/* A point of a curve at this step; an addition to one of the manifest's counters. */
static inline void meshd_metric(meshd_ctx *ctx, const char *name, double value) {
    ctx->calls->metric(ctx, name, value);
}
static inline void meshd_count(meshd_ctx *ctx, const char *name, uint64_t n) {
    ctx->calls->count(ctx, name, n);
}

/* Sends a record to one of the manifest's `feeds`, or with NULL to all, and to followers. */
static inline void meshd_push(meshd_ctx *ctx, const char *to, const void *record, size_t bytes) {
    ctx->calls->push(ctx, to, record, bytes);
}

/* In `item`: its result, as an array or as one number. The last call counts. */
static inline void meshd_result(meshd_ctx *ctx, enum meshd_type type, const void *values,
                                size_t count) {
    ctx->calls->result(ctx, (int)type, values, (int64_t)count);
}
static inline void meshd_result_int(meshd_ctx *ctx, int64_t value) {
    ctx->calls->result(ctx, MESHD_I64, &value, -1);
}
static inline void meshd_result_float(meshd_ctx *ctx, double value) {
    ctx->calls->result(ctx, MESHD_F64, &value, -1);
}

/* Ends the group after this step. All members call it in the same step. */
static inline void meshd_finish(meshd_ctx *ctx) { ctx->calls->finish(ctx); }

/* Refuses a setting, a task or an item, with a message for the user. It does not return. */
static inline void meshd_refuse(meshd_ctx *ctx, const char *message) {
    ctx->calls->refuse(ctx, message);
}

/* Adds the upper half of 32 lanes to the lower until one value is left, as a device does. */
#define MESHD_LANES 32
static inline float meshd_warp_sum(const float lanes[MESHD_LANES]) {
    float half[MESHD_LANES / 2];
    for (int lane = 0; lane < MESHD_LANES / 2; lane++)
        half[lane] = lanes[lane] + lanes[lane + MESHD_LANES / 2];
    for (int apart = MESHD_LANES / 4; apart > 0; apart /= 2)
        for (int lane = 0; lane < apart; lane++) half[lane] += half[lane + apart];
    return half[0];
}
