#include "ring.h"

#include <limits.h>
#include <sys/eventfd.h>

static struct entry *entry_of(struct ring *ring, uint32_t ticket) {
    return &ring->entries[ticket % RING_ENTRIES];
}

static uint64_t limit_of(struct entry *entry) {
    return atomic_load_explicit(&entry->limit, memory_order_relaxed);
}

/* How many tickets a stored "ticket + 1" is ahead of `ticket`; negative if it is behind. */
static int32_t lead(uint32_t stored, uint32_t ticket) { return (int32_t)(stored - (ticket + 1)); }

void ring_format(struct ring *ring, uint32_t first_ticket) {
    ring->header = (struct header){RING_MAGIC, LAYOUT_VERSION};
    /* As if the previous lap had been run: zeroes would look like ticket 2^32 - 1. */
    for (uint32_t old = first_ticket - RING_ENTRIES; old != first_ticket; old++) {
        struct entry *entry = entry_of(ring, old);
        atomic_init(&entry->sequence, old + 1);
        atomic_init(&entry->claim, (uint64_t)(old + 1) << 32);
        atomic_init(&entry->mark, old + 1);
    }
}

/* A node that is looking will find the ticket, and calls this in turn if it leaves one behind. */
static void wake_a_node(struct ring *ring) {
    if (atomic_load_explicit(&ring->nodes_asleep, memory_order_relaxed) &&
        !atomic_load_explicit(&ring->nodes_looking, memory_order_relaxed))
        bell_ring(&ring->ticket_bell, 1);
}

void ring_publish(struct ring *ring, struct ticket ticket) {
    struct entry *entry = entry_of(ring, ticket.number);
    entry->op = ticket.op;
    entry->arg = ticket.arg;
    atomic_store_explicit(&entry->limit, ticket.limit, memory_order_relaxed);
    /* Pairs with ring_claim: makes op, arg and limit visible. */
    atomic_store_explicit(&entry->sequence, ticket.number + 1, memory_order_release);
    wake_fence();
    wake_a_node(ring);
}

bool ring_collect(struct ring *ring, uint32_t ticket, struct completion *completion) {
    struct entry *entry = entry_of(ring, ticket);
    /* Pairs with ring_complete: sees the result, and all that the task wrote to the view. */
    if (atomic_load_explicit(&entry->mark, memory_order_acquire) != ticket + 1) return false;
    *completion = (struct completion){entry->result, entry->status};
    return true;
}

struct awaited {
    struct ring *ring;
    uint32_t ticket;
};

static bool is_complete(void *subject) {
    struct awaited *awaited = subject;
    return ring_collect(awaited->ring, awaited->ticket, &(struct completion){0});
}

bool ring_linger(struct ring *ring, uint32_t ticket, struct patience *patience) {
    return linger(patience, is_complete, &(struct awaited){ring, ticket});
}

enum outcome ring_await(struct ring *ring, uint32_t ticket, struct patience *patience,
                        int64_t deadline_ns) {
    if (ring_linger(ring, ticket, patience)) return DONE;

    struct awaited awaited = {ring, ticket};
    enum outcome outcome = DONE;
    while (outcome == DONE) {
        uint32_t heard = bell_read(&ring->result_bell);
        atomic_store_explicit(&ring->publisher_asleep, 1, memory_order_relaxed);
        wake_fence();
        if (is_complete(&awaited)) break;
        outcome = bell_sleep(&ring->result_bell, heard, deadline_ns);
    }
    atomic_store_explicit(&ring->publisher_asleep, 0, memory_order_relaxed);
    return outcome;
}

int ring_claimant(struct ring *ring, uint32_t ticket) {
    uint64_t claim = atomic_load_explicit(&entry_of(ring, ticket)->claim, memory_order_relaxed);
    return lead((uint32_t)(claim >> 32), ticket) == 0 ? (int)(claim % MAX_NODES) : -1;
}

uint64_t ring_edges(struct ring *ring, uint32_t index) {
    return atomic_load_explicit(&ring->nodes[index].edges, memory_order_relaxed);
}

static void set_edges(struct node *node, uint64_t edges) {
    atomic_store_explicit(&node->ring->nodes[node->index].edges, node->edges = edges,
                          memory_order_relaxed);
}

void ring_enter(struct node *node) { set_edges(node, 0); /* a predecessor may have died busy */ }

void ring_forget_node(struct ring *ring, uint32_t index) {
    atomic_fetch_and(&ring->nodes_looking, ~(1u << index));
    atomic_fetch_and(&ring->nodes_asleep, ~(1u << index));
    bell_ring(&ring->ticket_bell, INT_MAX); /* the others may have relied on it to look */
}

void ring_close(struct ring *ring) {
    atomic_store(&ring->closed, 1);
    bell_ring(&ring->ticket_bell, INT_MAX);
}

bool ring_closed(struct ring *ring) {
    return atomic_load_explicit(&ring->closed, memory_order_relaxed);
}

bool ring_has_news(struct node *node) {
    struct entry *entry = entry_of(node->ring, node->next_ticket);
    uint32_t sequence = atomic_load_explicit(&entry->sequence, memory_order_relaxed);
    return lead(sequence, node->next_ticket) >= 0 || ring_closed(node->ring);
}

static bool has_news(void *node) { return ring_has_news(node); }

static void start_looking(struct node *node) {
    atomic_fetch_or_explicit(&node->ring->nodes_looking, 1u << node->index, memory_order_relaxed);
}

static void stop_looking(struct node *node) {
    atomic_fetch_and_explicit(&node->ring->nodes_looking, ~(1u << node->index),
                              memory_order_relaxed);
    wake_fence();
}

bool ring_claim(struct node *node, struct ticket *ticket) {
    for (;;) {
        uint32_t number = node->next_ticket;
        struct entry *entry = entry_of(node->ring, number);
        /* Pairs with ring_publish. */
        int32_t ahead = lead(atomic_load_explicit(&entry->sequence, memory_order_acquire), number);
        if (ahead < 0) return false;
        if (ahead > 0) { /* other nodes ran whole laps without us */
            node->next_ticket += (uint32_t)ahead - RING_ENTRIES + 1;
            continue;
        }
        node->next_ticket++;
        uint64_t claim = atomic_load_explicit(&entry->claim, memory_order_relaxed);
        if (lead((uint32_t)(claim >> 32), number) >= 0 ||
            !atomic_compare_exchange_strong(&entry->claim, &claim,
                                            (uint64_t)(number + 1) << 32 | node->index))
            continue;

        *ticket = (struct ticket){number, entry->op, entry->arg, limit_of(entry)};
        node->entry = entry;
        set_edges(node, node->edges + 1);
        stop_looking(node);
        if (has_news(node)) wake_a_node(node->ring);
        return true;
    }
}

enum outcome ring_take(struct node *node, struct ticket *ticket, int64_t deadline_ns) {
    struct ring *ring = node->ring;
    for (;;) {
        if (ring_closed(ring)) return CLOSED;
        if (ring_claim(node, ticket)) return DONE;
        if (linger(&node->patience, has_news, node)) continue;

        uint32_t heard = bell_read(&ring->ticket_bell);
        atomic_fetch_or(&ring->nodes_asleep, 1u << node->index);
        stop_looking(node);
        enum outcome outcome =
            has_news(node) ? DONE : bell_sleep(&ring->ticket_bell, heard, deadline_ns);
        atomic_fetch_and(&ring->nodes_asleep, ~(1u << node->index));
        if (outcome != DONE) return outcome;
        start_looking(node);
    }
}

void ring_complete(struct node *node, uint32_t ticket, struct completion completion) {
    struct ring *ring = node->ring;
    struct entry *entry = entry_of(ring, ticket);
    start_looking(node); /* before the mark, so that a prompt next ticket wakes nobody else */
    set_edges(node, node->edges + 1);
    entry->result = completion.result;
    entry->status = completion.status;
    /* Pairs with ring_collect. */
    atomic_store_explicit(&entry->mark, ticket + 1, memory_order_release);
    wake_fence();
    if (atomic_load_explicit(&ring->publisher_asleep, memory_order_relaxed))
        bell_ring(&ring->result_bell, INT_MAX);
    if (node->completion_fd >= 0) eventfd_write(node->completion_fd, 1);
}

/* Both sides store, fence and then load. So either the publisher sees that a step has begun, or the
 * node sees the hold before it begins that step. */
uint64_t ring_hold(struct ring *ring) {
    atomic_store_explicit(&ring->holding, 1, memory_order_relaxed);
    wake_fence();
    return atomic_load_explicit(&ring->steps_begun, memory_order_relaxed);
}

enum permit ring_begin_step(struct node *node, uint64_t step) {
    if (step >= limit_of(node->entry)) return GRANT_OVER;
    atomic_store_explicit(&node->ring->steps_begun, step + 1, memory_order_relaxed);
    wake_fence();
    if (ring_is_holding(node->ring)) return HELD;
    return step < limit_of(node->entry) ? MAY_STEP : GRANT_OVER;
}

void ring_lower_limit(struct ring *ring, uint32_t ticket, uint64_t limit) {
    atomic_store_explicit(&entry_of(ring, ticket)->limit, limit, memory_order_relaxed);
}

void ring_end_hold(struct ring *ring) {
    atomic_store(&ring->holding, 0); /* pairs with ring_is_holding: makes the limits visible */
    wake_fence();
}

bool ring_is_holding(struct ring *ring) { return atomic_load(&ring->holding); }
