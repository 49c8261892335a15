/* The relay: three actions that never block, and the thread that repeats them.
 * It runs inside the daemon, so it trusts nothing that it reads from a page. */
#pragma once

#include <pthread.h>

#include "wait.h"

struct relay {
    struct geometry geometry;
    struct page *pages[MAX_RANKS]; /* NULL for a rank on another host */
    uint64_t delivered[MAX_RANKS]; /* each rank's last round that has reached every page */
    int wake_fd;
    _Atomic bool stopping;
    pthread_t thread;
};

/* Whether `source` has released the round after the last one delivered. */
bool relay_due(struct relay *, uint32_t source);
/* Copies that round's slot into every other page, and returns its size in bytes. */
size_t relay_copy(struct relay *, uint32_t source);
/* Releases that round's counter in every other page. */
void relay_forward(struct relay *, uint32_t source);

/* For other hosts: the slot that relay_copy would copy, and a copy of one that has come from there.
 * relay_put is false, and does nothing, unless the slot is of the next round. */
const struct slot *relay_next_slot(struct relay *, uint32_t source, size_t *bytes);
bool relay_put(struct relay *, uint32_t source, const void *slot, size_t bytes);

int relay_start(struct relay *); /* 0, or an errno */
void relay_stop(struct relay *);
