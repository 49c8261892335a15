/* A send, a receive, or both at once: actions that never block, and the loop that repeats them. */
#pragma once

#include "inbox.h"

#define NOBODY UINT32_MAX

struct transfer {
    struct member *member;
    struct transfer *next;    /* goes on beside this one, with other ranks */
    struct envelope envelope; /* of what is sent. The receive looks for the same label */
    uint32_t to, source;      /* each becomes NOBODY once its half is over */

    const unsigned char *payload;
    size_t bytes, written_bytes;
    bool begun, unreleased, receive_is_next;

    struct letter **link; /* to the first of the source's letters that is not known to differ */
};

/* With `member`, `next`, `envelope`, `to`, `source` and `payload` set. Returns 0, or an errno. */
int transfer_begin(struct transfer *);

/* Takes the next action of a list: fill a channel, release it, or take in. TIMED_OUT if there is
 * none. FOUND until that receive has been given a place for the message, or has declined it. */
enum outcome transfer_act(struct transfer *);
uint32_t transfer_lacking(void *transfer);

struct transfer *transfer_finder(struct transfer *); /* the one of a list that says FOUND */
static inline struct letter *transfer_found(struct transfer *transfer) { return *transfer->link; }
void transfer_accept(struct transfer *, void *out);
void transfer_decline(struct transfer *); /* the message stays in the inbox, and the send goes on */

/* Acts until DONE or FOUND, waiting at most `bound_ns` at a time, as collective_run does. */
enum outcome transfer_run(struct transfer *, int64_t bound_ns, int64_t *deadline_ns);
