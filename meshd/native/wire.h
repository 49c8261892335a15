/* A member's connections to the ranks on other hosts, which it drives itself. Nothing here blocks.
 *
 * Each host has a stand-in page for every rank that is elsewhere. The wire copies what that rank
 * releases into its stand-in, so rounds and channels work as they do on one host. A channel travels
 * on the *line* between its two members. A slot travels to one member of each host, whose
 * neighbours then read it from the stand-in.
 *
 * Whatever arrives has room: the rules that keep a member from overwriting its own page too early
 * hold for its stand-ins too. So a line never holds anything up. */
#pragma once

#include "member.h"

#define STAGING_BYTES (16u << 10) /* one TLS record */

/* These are shaped as OpenSSL's are. They leave EAGAIN in errno if they only have to wait. */
struct stream {
    void *handle;
    int (*read)(void *handle, void *bytes, int count);
    int (*write)(void *handle, const void *bytes, int count);
    int (*has_pending)(const void *handle); /* bytes that the socket no longer shows */
};

enum frame_kind { SLOT_BYTES = 1, SLOT_STAMP, FLOW };
#define GOES_ON 8u /* on a flow that the end of its buffer has cut short: it releases nothing yet */

/* `bytes` more follow it. */
struct frame {
    uint32_t kind, bytes;
    uint64_t number; /* a round, or how far the channel has been sent */
    uint64_t detail; /* an offset in the payload, or how far the other channel has been taken */
};

struct extent {
    unsigned char *at;
    size_t bytes;
};

struct line {
    int fd;               /* -1 if its owner says when it is ready */
    struct stream stream; /* without a handle, the socket is used as it is */
    bool is_open, is_ready, is_blocked, carries_slots;

    uint64_t sent_round, flow_sent, flow_taken; /* as far as they have been framed */
    uint32_t next_part;
    struct extent staged, unstaged; /* to be written, in this order */
    struct frame arriving;
    size_t header_bytes; /* how much of that has come */
    struct extent unfilled;
    unsigned char staging[2][STAGING_BYTES];
};

struct wire {
    int poll_fd, knock_fd; /* of its sockets; and of the thread that wakes a sleeper for them */
    uint32_t blocked, ready; /* counts of lines */
    uint32_t hosts[MAX_RANKS];
    int page_fds[MAX_RANKS];
    struct line *lines[MAX_RANKS];  /* by rank; NULL on this host */
    struct extent parts[MAX_RANKS]; /* of the last slot: what each rank needs, and ours what all do */
};

static inline struct line *line_to(struct member *member, uint32_t rank) {
    return member->wire ? member->wire->lines[rank] : NULL;
}
static inline bool wire_is_flushed(struct member *member) {
    return !member->wire || !member->wire->blocked;
}
static inline bool line_is_flushed(struct member *member, uint32_t rank) {
    return !line_to(member, rank) || !line_to(member, rank)->is_blocked;
}

/* Both write whatever has been released and not yet written, as far as there is room. */
void wire_send_round(struct member *);
void wire_send_to(struct member *, uint32_t rank);

bool wire_has_news(struct member *); /* any thread may ask */
bool wire_pump(struct member *);     /* reads and writes. Returns whether it had news */
void wire_watch(struct wire *, uint32_t rank); /* once, for each line that is open */
void wire_note_ready(struct wire *, uint32_t rank);
/* Before a sleep: the next news rings our door. */
void wire_ask_for_knock(struct member *);
