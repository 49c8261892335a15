/* The relay: actions that never block, and the thread that repeats them.
 * It runs inside the daemon, so it trusts nothing that it reads from a page. */
#pragma once

#include <pthread.h>

#include "wait.h"

/* What the relay has done with one rank's `flow` towards another. */
struct carried {
    uint64_t sent, taken; /* as it last read them. It has copied the bytes up to `sent` */
    bool open;            /* the channel has its memory */
};

struct relay {
    struct geometry geometry;
    struct page *pages[MAX_RANKS];
    uint64_t delivered[MAX_RANKS]; /* each rank's last round that has reached every page */
    int page_fds[MAX_RANKS];       /* to allocate channels in; -1 if all are allocated */
    struct door *doors;
    struct carried *carried;      /* size * size, by source and then target */
    uint64_t activity[MAX_RANKS]; /* each page's, when its flows were last looked at */
    _Atomic int refusal;          /* the errno with which the system refused a channel's memory */
    int wake_fd;
    int knock_fd; /* between hosts: an epoll of the sleeping members' wires; or else -1 */
    _Atomic bool stopping;
    pthread_t thread;
};

/* Whether `source` has released the round after the last one delivered. */
bool relay_due(struct relay *, uint32_t source);
/* Copies that round's slot into every other page, and returns its size in bytes. */
size_t relay_copy(struct relay *, uint32_t source);
/* Releases that round's counter in every other page. */
void relay_forward(struct relay *, uint32_t source);

/* Channels. Whether any flow of `source` may have changed since this last said so. */
bool relay_has_traffic(struct relay *, uint32_t source);
bool relay_flow_due(struct relay *, uint32_t source, uint32_t target);
/* Copies the new bytes into the target's page, and returns how many there are. */
size_t relay_flow_copy(struct relay *, uint32_t source, uint32_t target);
/* Releases both counters there. */
void relay_flow_forward(struct relay *, uint32_t source, uint32_t target);

static inline struct carried *carried_of(struct relay *relay, uint32_t source, uint32_t target) {
    return &relay->carried[source * relay->geometry.size + target];
}

/* With a `knock_fd` the thread copies nothing, and only wakes those whose wires have news. */
int relay_start(struct relay *); /* 0, or an errno */
void relay_stop(struct relay *);
