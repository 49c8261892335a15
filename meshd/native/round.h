/* A member's side of rounds: actions that never block, and the loop that repeats them. */
#pragma once

#include "fold.h"
#include "wait.h"

/* A member's private state. */
struct member {
    struct geometry geometry;
    uint32_t rank;
    /* Where to read each rank's lane: in that rank's page if the link is direct, else in ours. */
    struct page *pages[MAX_RANKS];
    int relay_fd;   /* the eventfd that wakes the relay, or -1 if the link is direct */
    uint64_t round; /* the last one that we released */
    int32_t core;   /* where we ran then */
    struct patience patience;
};

/* One collective, which takes as many rounds as its payload needs slots. */
struct collective {
    struct stamp stamp;
    fold_fn *fold; /* without one, anything but a broadcast gathers */
    const unsigned char *in;
    unsigned char *out;
    size_t bytes, done_bytes;
    bool paused; /* its caller has had control since the fill, and may have changed `in` */
    enum { TO_FILL, TO_RELEASE, TO_FOLD } next;
};

void page_format(struct page *, struct geometry, uint64_t round);
void page_wake(struct page *, struct geometry); /* whoever sleeps on any of its lanes */

int round_missing(struct member *); /* a rank whose slot has not arrived, or -1 */
const struct slot *round_slot(struct member *, uint32_t rank);

/* Takes the collective's next action: fill, release or fold. TIMED_OUT if a slot is missing. */
enum outcome collective_act(struct member *, struct collective *);

/* Runs rounds until the collective is DONE, waiting at most `bound_ns` for each. After TIMED_OUT
 * or INTERRUPTED, call it again. `*deadline_ns` starts at 0 and carries a wait across signals. */
enum outcome collective_run(struct member *, struct collective *, int64_t bound_ns,
                            int64_t *deadline_ns);
