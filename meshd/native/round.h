/* A member's side of rounds: actions that never block, and the loop that repeats them. */
#pragma once

#include "fold.h"
#include "member.h"

/* One collective, which takes as many rounds as its payload needs slots. */
struct collective {
    struct stamp stamp;
    fold_fn *fold; /* without one, anything but a broadcast gathers */
    const unsigned char *in;
    unsigned char *out;
    size_t bytes, done_bytes;
    size_t part_bytes; /* if its fold is shared out: how much each rank folds in a round */
    bool paused;       /* its caller has had control since the fill, and may have changed `in` */
    enum { TO_FILL, TO_RELEASE, TO_FOLD } next;
};

/* Decides whether to share the fold out. All ranks with the same stamp decide alike. */
void collective_plan(struct member *, struct collective *);

/* For a member that has moved to fresh pages. No rank had finished the round that it was in. */
void collective_post_again(struct member *, struct collective *);

/* Yielding helps only if a member that we wait for wants our core. A relay always may. */
bool round_is_worth_spinning(struct member *);
int round_missing(struct member *); /* a rank whose slot has not arrived, or -1 */
uint32_t round_lacking(void *member);
const struct slot *round_slot(struct member *, uint32_t rank);

/* Takes the collective's next action: fill, release or fold. TIMED_OUT if a slot is missing. */
enum outcome collective_act(struct member *, struct collective *);

/* Runs rounds until the collective is DONE, waiting at most `bound_ns` for each. After TIMED_OUT
 * or INTERRUPTED, call it again. `*deadline_ns` starts at 0 and carries a wait across signals. */
enum outcome collective_run(struct member *, struct collective *, int64_t bound_ns,
                            int64_t *deadline_ns);
