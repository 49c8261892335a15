/* What lives in shared memory. Python learns sizes from here and never names an offset. */
#pragma once

#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define LAYOUT_VERSION 2u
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
    _Atomic uint64_t limit; /* a hold may lower it */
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
    alignas(LINE) _Atomic uint32_t holding;     /* publisher: begin no step, for limits may fall */
    alignas(LINE) _Atomic uint64_t steps_begun; /* the node: its step + 1, before it begins that */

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

/* One member's counters for its two channels with another. Both count bytes, and never wrap. */
struct flow {
    alignas(LINE) _Atomic uint64_t sent;  /* it has written these for the other */
    alignas(LINE) _Atomic uint64_t taken; /* it has read these of the other's */
    _Atomic uint32_t cannot_borrow;       /* the system does not let it read the other's memory */
};

/* One rank's part of a page. */
struct lane {
    alignas(LINE) _Atomic uint64_t counter; /* its last round */
    _Atomic int32_t core;                   /* where it last ran: a hint for those who wait */
    struct flow ours;                       /* the page's member, towards this rank */
    struct flow theirs;                     /* the relay's copy of this rank's, towards us */
};

/* One member's exchange page. Its lanes follow it, then the slots, and then the channels' bytes. */
struct page {
    struct header header;
    _Atomic uint32_t closed;
    alignas(LINE) _Atomic uint64_t slept_ns; /* how long its member has waited for others, in all */
    _Atomic int64_t asleep_since_ns;         /* or 0 */
    alignas(LINE) _Atomic uint32_t relay_asleep;
    alignas(LINE) _Atomic uint64_t activity; /* rises after any `ours` has, for the relay */
};

/* Where a member sleeps. A group's doors share a region, which all of its members may write. */
struct door {
    alignas(LINE) _Atomic uint32_t awaited; /* 0 while its member is awake */
    bell_t bell;
};

/* What a sleeper waits for. Any sleeper is also woken by bytes in its channels. */
#define AWAITS_BYTES 1u
#define AWAITS_ROOM 2u
#define AWAITS_OWNER 4u /* a ticket, or the end of a hold */
#define AWAITS_ROUND_OF(rank) (((rank) + 1u) << 8)
#define AWAITS_A_ROUND (~0xffu) /* the bits that say whose */

/* Each process keeps its own copy of this, so no other process can change its idea of a bound. */
struct geometry {
    uint32_t size, slot_bytes;
    uint32_t channel_bytes; /* a power of two */
    uint32_t relayed;       /* so each page has copies of the other ranks' slots and channels */
};

static inline struct lane *lane_of(struct page *page, uint32_t rank) {
    return (struct lane *)(page + 1) + rank;
}

static inline size_t slot_offset(struct geometry g, size_t index) {
    return sizeof(struct page) + g.size * sizeof(struct lane) + index * (LINE + g.slot_bytes);
}
static inline struct slot *slot_of(struct page *page, struct geometry g, uint32_t rank,
                                   uint64_t round) {
    return (struct slot *)((char *)page + slot_offset(g, (g.relayed ? 2 * rank : 0) + round % 2));
}

/* This much is allocated at once. Each channel beyond it gets its memory when it is first used. */
static inline size_t page_bytes(struct geometry g) {
    return (slot_offset(g, g.relayed ? 2 * g.size : 2) + 4095) / 4096 * 4096;
}
static inline size_t outgoing_offset(struct geometry g, uint32_t to) {
    return page_bytes(g) + (size_t)to * g.channel_bytes;
}
static inline size_t incoming_offset(struct geometry g, uint32_t source) { /* if it is relayed */
    return outgoing_offset(g, g.size + source);
}
static inline size_t page_span_bytes(struct geometry g) {
    return outgoing_offset(g, g.relayed ? 2 * g.size : g.size);
}
