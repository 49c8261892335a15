/* A member's private state, and how it waits for the others. */
#pragma once

#include "wait.h"

/* Our ends of the two channels with one rank. The counters are our copies of those in the pages. */
struct peer {
    uint64_t written, sent, seen_taken; /* outgoing: `sent` follows `written` at each release */
    uint64_t read, taken, seen_sent;    /* incoming: `taken` follows `read` now and then */

    struct letter *first, **end; /* its messages that nobody has received yet, oldest first */
    struct letter *arriving;     /* the last of them, while some of it is still in the channel */
    uint64_t messages_sent, messages_received;
};

struct member {
    struct geometry geometry;
    uint32_t rank;
    /* Where to read each rank's lane: in that rank's page if the link is direct, else in ours. */
    struct page *pages[MAX_RANKS];
    struct door *doors; /* by rank */
    int page_fd;        /* of our own page, to allocate channels in; -1 if all are allocated */
    int relay_fd;       /* the eventfd that wakes the relay, or -1 if the link is direct */
    struct wire *wire;  /* to the ranks on other hosts, if there are any */
    uint64_t round;     /* the last one that we released */
    int32_t core;       /* where we last said that we run */
    struct patience patience;
    bool timed_out; /* our last sleep lasted its whole bound */

    struct peer peers[MAX_RANKS];
    uint64_t activity;
    size_t inbox_bytes, max_inbox_bytes; /* what letters take up, and when to admit no more */
    bool out_of_memory;                  /* which is as if they had reached that */
    uint32_t letters_filling;            /* admitted, and not whole yet */
};

static inline struct page *own_page(struct member *member) { return member->pages[member->rank]; }

void page_format(struct page *, struct geometry, uint64_t round);

/* Call this before a release. */
void member_note_core(struct member *);
/* Call this after a release and wake_fence(), if the link is relayed. */
void member_wake_relay(struct member *);
/* Whether that rank wants the core that we are on, so that spinning would only delay it. */
bool member_shares_core(struct member *, uint32_t rank);

struct need {
    uint32_t (*lacking)(void *subject); /* some AWAITS_ reasons, or 0 once the wait is over */
    void *subject;
    bool at_rest; /* it is not waiting for other members, so the time does not count as that */
    bool leaves_channels; /* its caller empties them, perhaps from another thread */
};

/* Takes in what its wire and its channels have for it. Returns whether there was anything. */
bool member_drain(struct member *);

/* Waits, and meanwhile empties our incoming channels. DONE only means "look again".
 * `*deadline_ns` starts at 0 and carries a wait across signals. A bound of 0 never waits. */
enum outcome member_await(struct member *, struct need, int64_t bound_ns, int64_t *deadline_ns);
