/* The relay's part in channels. It mirrors a channel's bytes and both counters into the other
 * member's page, at the same positions. A sender never overwrites what has not been taken, so the
 * copy always has room. */
#include <fcntl.h>

#include "channel.h"
#include "relay.h"

static unsigned char *outgoing(struct relay *relay, uint32_t source, uint32_t target) {
    return (unsigned char *)relay->pages[source] + outgoing_offset(relay->geometry, target);
}

static unsigned char *incoming(struct relay *relay, uint32_t source, uint32_t target) {
    return (unsigned char *)relay->pages[target] + incoming_offset(relay->geometry, source);
}

static bool allocate(struct relay *relay, uint32_t rank, size_t offset) {
    if (relay->page_fds[rank] < 0) return true;
    int error = posix_fallocate(relay->page_fds[rank], (off_t)offset, relay->geometry.channel_bytes);
    if (error) atomic_store(&relay->refusal, error);
    return !error;
}

/* Touching a page that the system cannot supply would end the daemon with SIGBUS. */
static bool open_channel(struct relay *relay, uint32_t source, uint32_t target) {
    struct carried *carried = carried_of(relay, source, target);
    if (!carried->open)
        carried->open = allocate(relay, source, outgoing_offset(relay->geometry, target)) &&
                        allocate(relay, target, incoming_offset(relay->geometry, source));
    return carried->open;
}

/* A source's counters as they are now, except for values that no honest member could have. */
static struct carried read_flow(struct relay *relay, uint32_t source, uint32_t target) {
    struct flow *flow = &lane_of(relay->pages[source], target)->ours;
    struct carried now = *carried_of(relay, source, target);
    /* Pair with channel_release and channel_hand_back. */
    uint64_t sent = atomic_load_explicit(&flow->sent, memory_order_acquire);
    uint64_t taken = atomic_load_explicit(&flow->taken, memory_order_acquire);
    if (sent - now.sent <= relay->geometry.channel_bytes) now.sent = sent;
    if (taken > now.taken && taken <= carried_of(relay, target, source)->sent) now.taken = taken;
    return now;
}

bool relay_flow_due(struct relay *relay, uint32_t source, uint32_t target) {
    struct carried now = read_flow(relay, source, target), *carried = carried_of(relay, source, target);
    return source != target && (now.sent != carried->sent || now.taken != carried->taken);
}

size_t relay_flow_copy(struct relay *relay, uint32_t source, uint32_t target) {
    struct carried now = read_flow(relay, source, target), *carried = carried_of(relay, source, target);
    size_t size = relay->geometry.channel_bytes, count = now.sent - carried->sent;
    carried->taken = now.taken;
    if (!count || !open_channel(relay, source, target)) return 0;
    size_t offset = carried->sent & (size - 1), first = count < size - offset ? count : size - offset;
    const unsigned char *from = outgoing(relay, source, target);
    memcpy(incoming(relay, source, target) + offset, from + offset, first);
    memcpy(incoming(relay, source, target), from, count - first);
    carried->sent = now.sent;
    return count;
}

void relay_flow_forward(struct relay *relay, uint32_t source, uint32_t target) {
    struct carried *carried = carried_of(relay, source, target);
    struct flow *copy = &lane_of(relay->pages[target], source)->theirs;
    /* Pairs with channel_available: makes the copied bytes visible. */
    atomic_store_explicit(&copy->sent, carried->sent, memory_order_release);
    /* Pairs with channel_room: we too have finished with the bytes that the source has taken. */
    atomic_store_explicit(&copy->taken, carried->taken, memory_order_release);
    wake_fence();
    door_knock(&relay->doors[target], AWAITS_BYTES);
}
