#include "wire.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#define EVENTS_AT_ONCE 64

static size_t least(size_t a, size_t b) { return a < b ? a : b; }

static void advance(struct extent *extent, size_t count) {
    extent->at += count;
    extent->bytes -= count;
}

static void watch(struct wire *wire, uint32_t rank, int operation) {
    struct line *line = wire->lines[rank];
    struct epoll_event event = {EPOLLIN | (line->is_blocked ? EPOLLOUT : 0), {.u32 = rank}};
    if (line->fd >= 0) epoll_ctl(wire->poll_fd, operation, line->fd, &event);
}

static void set_blocked(struct wire *wire, uint32_t rank, bool is_blocked) {
    if (wire->lines[rank]->is_blocked == is_blocked) return;
    wire->lines[rank]->is_blocked = is_blocked;
    wire->blocked += is_blocked ? 1 : (uint32_t)-1;
    watch(wire, rank, EPOLL_CTL_MOD);
}

/* The daemons hold the socket too. They see this, and start another epoch. */
static void hang_up(struct wire *wire, uint32_t rank) {
    set_blocked(wire, rank, false);
    watch(wire, rank, EPOLL_CTL_DEL);
    wire->lines[rank]->is_open = false;
    shutdown(wire->lines[rank]->fd, SHUT_RDWR);
}

/* Returns how many bytes it has moved, which is 0 if it must wait or the line has broken. */
static size_t move(struct wire *wire, uint32_t rank, struct extent extent, bool writes) {
    struct line *line = wire->lines[rank];
    struct stream it = line->stream;
    ssize_t count;
    do {
        errno = 0;
        if (it.handle)
            count = writes ? it.write(it.handle, extent.at, (int)extent.bytes)
                           : it.read(it.handle, extent.at, (int)extent.bytes);
        else
            count = writes ? send(line->fd, extent.at, extent.bytes, MSG_NOSIGNAL)
                           : recv(line->fd, extent.at, extent.bytes, 0);
    } while (count < 0 && errno == EINTR);
    if (count <= 0 && errno != EAGAIN && line->fd >= 0) hang_up(wire, rank);
    return count > 0 ? (size_t)count : 0;
}

/* Sending. Frames are made from our counters when the line has room, so nothing is queued. */

static bool next_of_slot(struct member *member, uint32_t to, struct frame *frame) {
    struct wire *wire = member->wire;
    struct line *line = wire->lines[to];
    if (!line->carries_slots || line->sent_round == member->round) return false;
    struct slot *slot = slot_of(own_page(member), member->geometry, member->rank, member->round);
    while (line->next_part < member->geometry.size) {
        uint32_t rank = line->next_part++;
        if (!wire->parts[rank].bytes || (rank != member->rank && wire->hosts[rank] != wire->hosts[to]))
            continue;
        line->unstaged = wire->parts[rank];
        *frame = (struct frame){SLOT_BYTES, .number = member->round,
                                .detail = (uint64_t)(line->unstaged.at - slot->payload)};
        return true;
    }
    line->next_part = 0;
    line->unstaged = (struct extent){(unsigned char *)&slot->stamp, sizeof slot->stamp};
    *frame = (struct frame){SLOT_STAMP, .number = line->sent_round = member->round};
    return true;
}

static bool next_of_flow(struct member *member, uint32_t to, struct frame *frame) {
    struct line *line = member->wire->lines[to];
    struct peer *peer = &member->peers[to];
    if (line->flow_sent == peer->sent && line->flow_taken == peer->taken) return false;
    size_t size = member->geometry.channel_bytes, offset = line->flow_sent & (size - 1);
    line->unstaged.at = (unsigned char *)own_page(member) + outgoing_offset(member->geometry, to) + offset;
    line->unstaged.bytes = least(peer->sent - line->flow_sent, size - offset);
    line->flow_sent += line->unstaged.bytes;
    *frame = (struct frame){FLOW, .number = line->flow_sent, .detail = line->flow_taken = peer->taken};
    frame->kind |= line->flow_sent < peer->sent ? GOES_ON : 0;
    return true;
}

/* Small frames share one write, and the bulk of a large one is written from where it is. */
static void stage(struct member *member, uint32_t to) {
    struct line *line = member->wire->lines[to];
    struct extent room = {line->staging[0], STAGING_BYTES};
    for (struct frame frame; line->unstaged.bytes < STAGING_BYTES || room.bytes < STAGING_BYTES;) {
        size_t count = least(line->unstaged.bytes, room.bytes);
        if (count) memcpy(room.at, line->unstaged.at, count), advance(&line->unstaged, count);
        advance(&room, count);
        if (room.bytes < sizeof frame) break;
        if (!next_of_slot(member, to, &frame) && !next_of_flow(member, to, &frame)) break;
        frame.bytes = (uint32_t)line->unstaged.bytes;
        memcpy(room.at, &frame, sizeof frame);
        advance(&room, sizeof frame);
    }
    line->staged = (struct extent){line->staging[0], STAGING_BYTES - room.bytes};
    if (!line->staged.bytes) { /* TLS must be offered the same bytes until it has taken them */
        line->staged = line->unstaged;
        line->unstaged.bytes = 0;
    }
}

void wire_send_to(struct member *member, uint32_t rank) {
    struct wire *wire = member->wire;
    struct line *line = wire->lines[rank];
    while (line->is_open) {
        if (!line->staged.bytes) stage(member, rank);
        size_t count = line->staged.bytes ? move(wire, rank, line->staged, true) : 0;
        if (!count) break;
        advance(&line->staged, count);
    }
    set_blocked(wire, rank, line->is_open && line->staged.bytes);
}

void wire_send_round(struct member *member) {
    uint32_t size = member->geometry.size;
    for (uint32_t step = 1; step < size; step++) { /* so that not all begin with the same host */
        uint32_t rank = (member->rank + step) % size;
        if (line_to(member, rank) && line_to(member, rank)->carries_slots) wire_send_to(member, rank);
    }
}

/* Receiving. */

/* Says where the frame's bytes belong. False if no sound member would have sent it. */
static bool begin_frame(struct member *member, uint32_t source) {
    struct line *line = member->wire->lines[source];
    struct frame frame = line->arriving;
    struct geometry geometry = member->geometry;
    struct page *page = member->pages[source];
    struct slot *slot = slot_of(page, geometry, source, frame.number);
    uint64_t start = frame.number - frame.bytes, offset = start & (geometry.channel_bytes - 1);
    size_t circle = outgoing_offset(geometry, member->rank);
    line->unfilled.bytes = frame.bytes;
    switch (frame.kind & ~GOES_ON) {
    case SLOT_BYTES:
        if (frame.bytes > geometry.slot_bytes || frame.detail > geometry.slot_bytes - frame.bytes) return false;
        line->unfilled.at = slot->payload + frame.detail;
        return true;
    case SLOT_STAMP:
        line->unfilled.at = (unsigned char *)&slot->stamp;
        return frame.bytes == sizeof slot->stamp;
    case FLOW:
        line->unfilled.at = (unsigned char *)page + circle + offset;
        if (!start && frame.bytes && line->fd >= 0 &&
            posix_fallocate(member->wire->page_fds[source], (off_t)circle, geometry.channel_bytes))
            return false;
        return offset + frame.bytes <= geometry.channel_bytes;
    }
    return false;
}

static void end_frame(struct member *member, uint32_t source) {
    struct frame frame = member->wire->lines[source]->arriving;
    if (frame.kind == SLOT_STAMP) {
        struct lane *stand_in = lane_of(member->pages[source], source);
        /* Pairs with has_released: makes the slot visible to this host's other members. */
        atomic_store_explicit(&stand_in->counter, frame.number, memory_order_release);
        wake_fence();
        doors_tell_of_round(member->doors, member->geometry.size, source);
    } else if (frame.kind == FLOW) { /* only we read these */
        struct flow *flow = &lane_of(member->pages[source], member->rank)->ours;
        atomic_store_explicit(&flow->sent, frame.number, memory_order_relaxed);
        atomic_store_explicit(&flow->taken, frame.detail, memory_order_relaxed);
    }
    member->wire->lines[source]->header_bytes = 0;
}

static void unpack(struct member *member, uint32_t source, struct extent data) {
    struct line *line = member->wire->lines[source];
    do {
        size_t count = least(data.bytes, sizeof line->arriving - line->header_bytes);
        memcpy((char *)&line->arriving + line->header_bytes, data.at, count);
        advance(&data, count);
        if ((line->header_bytes += count) < sizeof line->arriving) return;
        if (count && !begin_frame(member, source)) {
            hang_up(member->wire, source);
            return;
        }
        count = least(data.bytes, line->unfilled.bytes);
        memcpy(line->unfilled.at, data.at, count);
        advance(&data, count);
        advance(&line->unfilled, count);
        if (!line->unfilled.bytes) end_frame(member, source);
    } while (data.bytes);
}

static void receive_from(struct member *member, uint32_t source) {
    struct line *line = member->wire->lines[source];
    for (bool has_more = true; has_more && line->is_open;) {
        struct extent staging = {line->staging[1], STAGING_BYTES};
        bool is_bulk = line->unfilled.bytes >= STAGING_BYTES;
        struct extent into = is_bulk ? line->unfilled : staging;
        size_t count = move(member->wire, source, into, false);
        if (!count) return;
        if (is_bulk) advance(&line->unfilled, count);
        unpack(member, source, (struct extent){staging.at, is_bulk ? 0 : count});
        struct stream it = line->stream;
        has_more = count == into.bytes || (it.handle && it.has_pending(it.handle));
    }
}

/* Both. */

void wire_watch(struct wire *wire, uint32_t rank) { watch(wire, rank, EPOLL_CTL_ADD); }

void wire_note_ready(struct wire *wire, uint32_t rank) {
    wire->ready += !wire->lines[rank]->is_ready;
    wire->lines[rank]->is_ready = true;
}

bool wire_has_news(struct member *member) {
    struct wire *wire = member->wire;
    if (!wire || wire->poll_fd < 0) return wire && wire->ready;
    return epoll_wait(wire->poll_fd, &(struct epoll_event){0}, 1, 0) > 0;
}

static void serve(struct member *member, uint32_t rank) {
    receive_from(member, rank);
    if (member->wire->lines[rank]->is_blocked) wire_send_to(member, rank);
}

bool wire_pump(struct member *member) {
    struct wire *wire = member->wire;
    if (!wire) return false;
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = wire->poll_fd < 0 ? 0 : epoll_wait(wire->poll_fd, events, EVENTS_AT_ONCE, 0);
    for (int at = 0; at < count; at++) serve(member, events[at].data.u32);
    for (uint32_t rank = 0; wire->ready; rank++) {
        if (!wire->lines[rank] || !wire->lines[rank]->is_ready) continue;
        wire->lines[rank]->is_ready = false;
        wire->ready--;
        count++;
        serve(member, rank);
    }
    return count > 0;
}

void wire_ask_for_knock(struct member *member) {
    struct wire *wire = member->wire;
    if (!wire) return;
    struct epoll_event once = {EPOLLIN | EPOLLONESHOT, {.u32 = member->rank}};
    if (epoll_ctl(wire->knock_fd, EPOLL_CTL_MOD, wire->poll_fd, &once))
        epoll_ctl(wire->knock_fd, EPOLL_CTL_ADD, wire->poll_fd, &once);
}
