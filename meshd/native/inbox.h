/* The messages that have reached a member, and that nobody has received yet.
 *
 * In a channel a message is its envelope, its payload, and padding up to MESSAGE_ALIGNMENT. Once its
 * envelope is read it is a *letter*. The payload then goes straight to the receive that *claims*
 * it, or else, once the letter is *admitted*, into private memory.
 *
 * A long payload may be *lent*: the channel then carries only its address, and the receiver copies
 * it straight out of the sender's memory. If the system forbids that, it follows as usual. */
#pragma once

#include "member.h"

#define MESSAGE_ALIGNMENT 64u
#define MAX_DIMS 64u /* numpy's limit */

/* A receive takes the oldest message of its source that has the same label. */
struct label {
    uint64_t step, context; /* the context tells subgroups apart, and collectives from messages */
    uint64_t tag;
    uint16_t phase; /* whether it is of init, a step or an export */
    uint16_t is_lent, dtype, ndim; /* these are not compared */
};
_Static_assert(sizeof(struct label) == 32, "a label has no padding");

struct envelope {
    struct label label;
    uint64_t shape[MAX_DIMS]; /* only the first `ndim` travel */
};

struct loan {
    uint64_t pid, address;
};

struct letter {
    struct letter *next;
    struct label label;
    size_t bytes, arrived_bytes;
    enum { OPENED, ADMITTED, CLAIMED } state;
    unsigned char *data; /* its own if admitted, the receive's if claimed */
    uint64_t shape[];
};

static inline size_t envelope_bytes(const struct label *label) {
    return sizeof *label + label->ndim * sizeof(uint64_t);
}
static inline size_t padding_after(uint64_t position) { return -position % MESSAGE_ALIGNMENT; }
size_t payload_bytes(const struct envelope *);

/* One action on what `source` has sent: open a letter, admit it, or take in some of its payload. */
bool inbox_can_take_in(struct member *, uint32_t source);
void inbox_take_in(struct member *, uint32_t source);

/* The same for all sources, except for claimed letters. Returns whether there was anything. */
bool inbox_can_drain(struct member *);
bool inbox_drain(struct member *);

bool inbox_is_full(struct member *);
/* A message to ourselves. False if there is no memory for it. */
bool inbox_post(struct member *, const struct envelope *, const void *payload);

void inbox_claim(struct member *, uint32_t source, struct letter *, void *out);
void inbox_remove(struct member *, uint32_t source, struct letter **link); /* once it is whole */
void inbox_clear(struct member *);
