#include "channel.h"

#include <fcntl.h>

#include "wire.h"

struct flow *flow_to(struct member *member, uint32_t rank) {
    return &lane_of(own_page(member), rank)->ours;
}

struct flow *flow_from(struct member *member, uint32_t rank) {
    return member->geometry.relayed ? &lane_of(own_page(member), rank)->theirs
                                    : &lane_of(member->pages[rank], member->rank)->ours;
}

/* One of our counters towards `rank` has risen. */
static void announce(struct member *member, uint32_t rank, uint32_t reason) {
    if (line_to(member, rank)) {
        wire_send_to(member, rank);
    } else if (member->geometry.relayed) {
        /* Pairs with relay_has_traffic: whoever sees this rise also sees that counter. */
        atomic_store_explicit(&own_page(member)->activity, ++member->activity, memory_order_release);
        wake_fence();
        member_wake_relay(member);
    } else {
        wake_fence();
        door_knock(&member->doors[rank], reason);
    }
}

int channel_open(struct member *member, uint32_t to) {
    if (member->peers[to].written || member->page_fd < 0) return 0;
    return posix_fallocate(member->page_fd, (off_t)outgoing_offset(member->geometry, to),
                           member->geometry.channel_bytes);
}

size_t channel_room(struct member *member, uint32_t to, size_t wanted) {
    struct peer *peer = &member->peers[to];
    size_t size = member->geometry.channel_bytes;
    if (size - (peer->written - peer->seen_taken) < wanted)
        /* Pairs with channel_hand_back or the relay: they have finished with the bytes before it. */
        peer->seen_taken = atomic_load_explicit(&flow_from(member, to)->taken, memory_order_acquire);
    uint64_t used = peer->written - peer->seen_taken;
    return used < size ? size - used : 0;
}

bool channel_is_empty(struct member *member, uint32_t to) {
    size_t size = member->geometry.channel_bytes;
    return channel_room(member, to, size) == size;
}

void channel_write(struct member *member, uint32_t to, const void *bytes, size_t count) {
    struct peer *peer = &member->peers[to];
    unsigned char *circle = (unsigned char *)own_page(member) + outgoing_offset(member->geometry, to);
    if (bytes) circle_put(circle, member->geometry.channel_bytes, peer->written, bytes, count);
    peer->written += count;
}

void channel_release(struct member *member, uint32_t to) {
    struct peer *peer = &member->peers[to];
    struct flow *flow = flow_to(member, to);
    member_note_core(member);
    /* Pairs with channel_available or the relay: makes the bytes visible. */
    atomic_store_explicit(&flow->sent, peer->sent = peer->written, memory_order_release);
    announce(member, to, AWAITS_BYTES);
}

static const unsigned char *circle_from(struct member *member, uint32_t source) {
    struct geometry geometry = member->geometry;
    return (const unsigned char *)member->pages[source] +
           (geometry.relayed ? incoming_offset(geometry, source)
                             : outgoing_offset(geometry, member->rank));
}

size_t channel_available(struct member *member, uint32_t source) {
    struct peer *peer = &member->peers[source];
    size_t size = member->geometry.channel_bytes;
    if (peer->seen_sent == peer->read)
        /* Pairs with channel_release or the relay: sees the bytes. */
        peer->seen_sent = atomic_load_explicit(&flow_from(member, source)->sent, memory_order_acquire);
    return peer->seen_sent - peer->read < size ? peer->seen_sent - peer->read : size;
}

void channel_peek(struct member *member, uint32_t source, void *bytes, size_t count) {
    circle_get(circle_from(member, source), member->geometry.channel_bytes,
               member->peers[source].read, bytes, count);
}

void channel_read(struct member *member, uint32_t source, void *bytes, size_t count) {
    struct peer *peer = &member->peers[source];
    if (bytes) channel_peek(member, source, bytes, count);
    peer->read += count;
    /* Room is handed back a quarter at a time, so a small message costs no answer. A sender waits
     * only while far more than that is in use. */
    if (peer->read - peer->taken >= member->geometry.channel_bytes / 4)
        channel_hand_back(member, source);
}

void channel_hand_back(struct member *member, uint32_t source) {
    struct peer *peer = &member->peers[source];
    struct flow *flow = flow_to(member, source);
    /* Pairs with channel_room or the relay: the bytes before it may be overwritten. */
    atomic_store_explicit(&flow->taken, peer->taken = peer->read, memory_order_release);
    announce(member, source, AWAITS_ROOM);
}
