/* What lives in shared memory. Python learns sizes from here and never names an offset. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define LAYOUT_VERSION 1u
#define RING_MAGIC 0x474e4952u /* "RING" */
#define PAGE_MAGIC 0x45474150u /* "PAGE" */

#define RING_ENTRIES 64u
#define MAX_NODES 32u
#define MAX_RANKS 256u
#define STAMP_DIMS 6

/* Words with different writers are this far apart. Two 64-byte lines, because x86 prefetches
 * lines in pairs and some Arm cores have 128-byte lines. */
#define LINE 128

struct header {
    uint32_t magic, version;
};

/* A futex word. Whoever wakes its sleepers changes it first, so a late sleeper does not sleep. */
typedef _Atomic uint32_t bell_t;

struct entry {
    alignas(LINE) _Atomic uint32_t sequence; /* publisher: ticket + 1 */
    uint32_t op, arg;
    uint64_t limit;
    alignas(LINE) _Atomic uint64_t claim; /* nodes: (ticket + 1) << 32 | node */
    alignas(LINE) _Atomic uint32_t mark;  /* the claimant: ticket + 1 */
    uint32_t result, status;
};

struct ring {
    struct header header;
    _Atomic uint32_t closed;

    alignas(LINE) _Atomic uint32_t nodes_looking; /* a bit for each node that is awake and free */
    alignas(LINE) _Atomic uint32_t nodes_asleep;
    alignas(LINE) bell_t ticket_bell;
    alignas(LINE) _Atomic uint32_t publisher_asleep;
    alignas(LINE) bell_t result_bell;

    struct entry entries[RING_ENTRIES];
    struct {
        alignas(LINE) _Atomic uint64_t edges; /* rises at each claim and each completion */
    } nodes[MAX_NODES];
};

/* Says which call a slot belongs to. All ranks' stamps of one round are equal, byte for byte. */
struct stamp {
    uint64_t round, step;
    uint64_t shape_hash; /* covers every dimension, however many and however long */
    uint32_t epoch, payload_bytes;
    uint16_t dtype, root;
    uint16_t operation, ndim;
    uint32_t shape[STAMP_DIMS]; /* for the error message */
};
_Static_assert(sizeof(struct stamp) == 64, "a stamp has no padding, so memcmp can compare it");

struct slot {
    struct stamp stamp;
    unsigned char payload[];
};

/* One rank's part of a page. Its two slots follow it. */
struct lane {
    alignas(LINE) _Atomic uint64_t counter;
    _Atomic int32_t core; /* where its member last ran: a hint for those who wait */
    alignas(LINE) bell_t bell;
};

/* One member's exchange page. A lane for each rank follows it. */
struct page {
    struct header header;
    _Atomic uint32_t closed;
    alignas(LINE) _Atomic uint32_t awaited; /* the owner sleeps on the lane of this rank - 1 */
    _Atomic uint64_t slept_ns;              /* how long it has done so, in all */
    alignas(LINE) _Atomic uint32_t relay_asleep;
};

/* Each process keeps its own copy of this, so no other process can change its idea of a bound. */
struct geometry {
    uint32_t size, slot_bytes;
};

static inline size_t slot_stride(struct geometry g) { return LINE + (size_t)g.slot_bytes; }
static inline size_t lane_stride(struct geometry g) {
    return sizeof(struct lane) + 2 * slot_stride(g);
}
static inline size_t page_bytes(struct geometry g) {
    return sizeof(struct page) + g.size * lane_stride(g);
}
static inline struct lane *lane_of(struct page *page, struct geometry g, uint32_t rank) {
    return (struct lane *)((char *)(page + 1) + rank * lane_stride(g));
}
static inline struct slot *slot_of(struct lane *lane, struct geometry g, uint64_t round) {
    return (struct slot *)((char *)(lane + 1) + round % 2 * slot_stride(g));
}
