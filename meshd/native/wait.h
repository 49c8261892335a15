/* Waiting without polling: spin briefly, yield briefly, then sleep.
 *
 * Release and acquire alone lose wake-ups, so every sleep follows one pattern. The sleeper reads
 * the bell, raises a flag, calls wake_fence() and looks again. The waker makes its change, calls
 * wake_fence() and reads the flag. At least one of the two then sees the other's store. */
#pragma once

#include <stdbool.h>

#include "layout.h"

#define FOREVER INT64_MAX

enum outcome {
    DONE, TIMED_OUT, INTERRUPTED, CLOSED,
    MISMATCH, /* the stamps of a round differ */
    FOUND,    /* a receive has met its message, and must be told where to put it */
    /* Which action a collective or a transfer took. It has more to take. */
    FILLED, RELEASED, FOLDED,
};

struct patience {
    bool spin;                 /* the other side is likely to be on another core */
    int64_t yield_after_ns;    /* until then yielding is known to be a bad bet */
    void (*settle_in)(void *); /* if set, is told when spinning has not been enough */
    void *listener;
};

static inline void wake_fence(void) { atomic_thread_fence(memory_order_seq_cst); }

int64_t now_ns(void);

/* Stays awake for some microseconds; returns whether `ready` came true meanwhile. */
bool linger(struct patience *, bool (*ready)(void *), void *subject);
bool yield_until(struct patience *, int64_t most_ns, bool (*ready)(void *), void *subject);

static inline uint32_t bell_read(bell_t *bell) {
    /* Pairs with bell_ring: whoever sees the new value also sees the reason for the ringing. */
    return atomic_load_explicit(bell, memory_order_acquire);
}

/* Sleeps unless the bell has rung since it read `heard`. DONE only means "look again". */
enum outcome bell_sleep(bell_t *, uint32_t heard, int64_t deadline_ns);
void bell_ring(bell_t *, int sleepers);

/* After wake_fence(): what the door's member sleeps for, or 0. */
static inline uint32_t door_awaited(struct door *door) {
    return atomic_load_explicit(&door->awaited, memory_order_relaxed);
}
static inline void door_knock(struct door *door, uint32_t reasons) {
    if (door_awaited(door) & reasons) bell_ring(&door->bell, 1);
}
static inline void doors_tell_of_round(struct door *doors, uint32_t size, uint32_t source) {
    for (uint32_t rank = 0; rank < size; rank++)
        if ((door_awaited(&doors[rank]) & AWAITS_A_ROUND) == AWAITS_ROUND_OF(source))
            bell_ring(&doors[rank].bell, 1);
}
