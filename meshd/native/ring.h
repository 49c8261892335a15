/* The ticket ring: one publisher, and up to MAX_NODES nodes that compete for its tickets.
 * Ticket numbers are u32 and wrap; they are only ever compared by their difference. */
#pragma once

#include "wait.h"

#define NO_LIMIT INT64_MAX

struct ticket {
    uint32_t number, op, arg;
    uint64_t limit;
};

struct completion {
    uint32_t result, status;
};

/* A node's private state. */
struct node {
    struct ring *ring;
    uint32_t index, next_ticket;
    int completion_fd; /* an eventfd for a publisher that runs an event loop, or -1 */
    struct patience patience;
    uint64_t edges;
    struct entry *entry; /* of the ticket that it took last */
};

enum permit { GRANT_OVER, MAY_STEP, HELD };

/* The publisher's side. It reuses an entry only once it has collected that entry's result. */
void ring_format(struct ring *, uint32_t first_ticket);
void ring_publish(struct ring *, struct ticket);
bool ring_collect(struct ring *, uint32_t ticket, struct completion *);
bool ring_linger(struct ring *, uint32_t ticket, struct patience *); /* never sleeps */
enum outcome ring_await(struct ring *, uint32_t ticket, struct patience *, int64_t deadline_ns);
int ring_claimant(struct ring *, uint32_t ticket); /* a node's index, or -1 */
uint64_t ring_edges(struct ring *, uint32_t index); /* odd while that node holds a ticket */
void ring_forget_node(struct ring *, uint32_t index);
void ring_close(struct ring *);

/* A hold on request. Once ring_hold has returned a number, the node begins no step at or past it
 * until ring_end_hold. So a grant's limit can meanwhile be lowered to that number, or any above. */
uint64_t ring_hold(struct ring *);
void ring_lower_limit(struct ring *, uint32_t ticket, uint64_t limit);
void ring_end_hold(struct ring *);

/* A node's side. */
void ring_enter(struct node *);
bool ring_closed(struct ring *);
bool ring_has_news(struct node *); /* a ticket, or its closing */
bool ring_claim(struct node *, struct ticket *);
enum outcome ring_take(struct node *, struct ticket *, int64_t deadline_ns);
void ring_complete(struct node *, uint32_t ticket, struct completion);
enum permit ring_begin_step(struct node *, uint64_t step); /* before each step of a grant */
bool ring_is_holding(struct ring *);
