#include "inbox.h"

#include <stdlib.h>
#include <sys/uio.h>

#include "channel.h"

#define ALLOCATOR_BYTES 32 /* about what malloc adds to a letter's two blocks */

size_t payload_bytes(const struct envelope *envelope) {
    size_t bytes = envelope->label.dtype & 0xffu;
    for (uint32_t axis = 0; axis < envelope->label.ndim; axis++) bytes *= envelope->shape[axis];
    return bytes;
}

static size_t cost_of(const struct letter *letter) {
    return sizeof *letter + letter->label.ndim * sizeof(uint64_t) + ALLOCATOR_BYTES + letter->bytes;
}

bool inbox_is_full(struct member *member) {
    return member->out_of_memory || member->inbox_bytes >= member->max_inbox_bytes;
}

static struct letter *new_letter(const struct envelope *envelope) {
    size_t shape_bytes = envelope->label.ndim * sizeof(uint64_t);
    struct letter *letter = malloc(sizeof *letter + shape_bytes);
    if (!letter) return NULL;
    *letter = (struct letter){.label = envelope->label, .bytes = payload_bytes(envelope)};
    memcpy(letter->shape, envelope->shape, shape_bytes);
    return letter;
}

static void append(struct peer *peer, struct letter *letter) {
    *(peer->first ? peer->end : &peer->first) = letter;
    peer->end = &letter->next;
}

static bool admit(struct member *member, struct letter *letter) {
    if (!(letter->data = malloc(letter->bytes ? letter->bytes : 1))) return false;
    letter->state = ADMITTED;
    member->inbox_bytes += cost_of(letter);
    return true;
}

static void open_letter(struct member *member, uint32_t source) {
    struct peer *peer = &member->peers[source];
    struct envelope envelope; /* a sender releases it whole */
    channel_read(member, source, &envelope.label, sizeof envelope.label);
    if (envelope.label.ndim > MAX_DIMS) abort(); /* a stray write has hit the channel */
    channel_read(member, source, envelope.shape, envelope.label.ndim * sizeof(uint64_t));
    if (!(peer->arriving = new_letter(&envelope))) abort(); /* Python could not go on either */
    append(peer, peer->arriving);
}

static bool copy_out_of(struct loan loan, struct letter *letter) {
    for (size_t done = 0; done < letter->bytes;) {
        struct iovec ours = {letter->data + done, letter->bytes - done};
        struct iovec theirs = {(void *)(uintptr_t)(loan.address + done), ours.iov_len};
        ssize_t count = process_vm_readv((pid_t)loan.pid, &ours, 1, &theirs, 1, 0);
        if (count <= 0) return false;
        done += (size_t)count;
    }
    return true;
}

/* The sender takes an empty channel to mean that its loan is over, so that is read last. */
static void borrow(struct member *member, uint32_t source, struct letter *letter) {
    struct loan loan;
    channel_peek(member, source, &loan, sizeof loan);
    if (copy_out_of(loan, letter))
        letter->arrived_bytes = letter->bytes;
    else
        atomic_store_explicit(&flow_to(member, source)->cannot_borrow, 1, memory_order_relaxed);
    letter->label.is_lent = false;
    channel_read(member, source, NULL,
                 sizeof loan + padding_after(member->peers[source].read + sizeof loan));
    channel_hand_back(member, source);
}

static void fill_letter(struct member *member, uint32_t source) {
    struct peer *peer = &member->peers[source];
    struct letter *letter = peer->arriving;
    if (letter->label.is_lent) borrow(member, source, letter);
    size_t count = letter->bytes - letter->arrived_bytes, most = member->geometry.channel_bytes / 4;
    if (count) {
        size_t available = channel_available(member, source);
        if (count > available) count = available;
        if (count > most) count = most; /* so that the sender can write while we read */
        channel_read(member, source, letter->data + letter->arrived_bytes, count);
    }
    if ((letter->arrived_bytes += count) < letter->bytes) return;
    channel_read(member, source, NULL, padding_after(peer->read));
    if (letter->state == ADMITTED) member->letters_filling--;
    peer->arriving = NULL;
}

bool inbox_can_take_in(struct member *member, uint32_t source) {
    struct letter *letter = member->peers[source].arriving;
    if (letter && letter->state == OPENED) return !inbox_is_full(member);
    return (letter && letter->arrived_bytes == letter->bytes) ||
           (source != member->rank && channel_available(member, source));
}

void inbox_take_in(struct member *member, uint32_t source) {
    struct letter *letter = member->peers[source].arriving;
    if (!letter)
        open_letter(member, source);
    else if (letter->state != OPENED)
        fill_letter(member, source);
    else if (admit(member, letter))
        member->letters_filling++;
    else
        member->out_of_memory = true;
}

/* A claimed letter's memory may be on a stack that is not running, so only its receive fills it. */
static bool can_drain(struct member *member, uint32_t source) {
    struct letter *letter = member->peers[source].arriving;
    return !(letter && letter->state == CLAIMED) && inbox_can_take_in(member, source);
}

bool inbox_can_drain(struct member *member) {
    for (uint32_t source = 0; source < member->geometry.size; source++)
        if (can_drain(member, source)) return true;
    return false;
}

bool inbox_drain(struct member *member) {
    bool any = false;
    for (uint32_t source = 0; source < member->geometry.size; source++) {
        /* A sender that never pauses must not keep us here. */
        struct peer *peer = &member->peers[source];
        uint64_t end = peer->read + member->geometry.channel_bytes;
        for (; peer->read < end && can_drain(member, source); any = true)
            inbox_take_in(member, source);
    }
    return any;
}

bool inbox_post(struct member *member, const struct envelope *envelope, const void *payload) {
    struct letter *letter = new_letter(envelope);
    if (!letter || !admit(member, letter)) {
        free(letter);
        member->out_of_memory = true;
        return false;
    }
    if (letter->bytes) memcpy(letter->data, payload, letter->arrived_bytes = letter->bytes);
    append(&member->peers[member->rank], letter);
    return true;
}

void inbox_claim(struct member *member, uint32_t source, struct letter *letter, void *out) {
    if (letter->state == ADMITTED) {
        if (letter->arrived_bytes) memcpy(out, letter->data, letter->arrived_bytes);
        free(letter->data);
        member->inbox_bytes -= cost_of(letter);
        if (letter == member->peers[source].arriving) member->letters_filling--;
    }
    member->out_of_memory = false;
    letter->state = CLAIMED;
    letter->data = out;
}

void inbox_remove(struct member *member, uint32_t source, struct letter **link) {
    struct letter *letter = *link;
    if (!(*link = letter->next)) member->peers[source].end = link;
    free(letter);
}

void inbox_clear(struct member *member) {
    for (uint32_t source = 0; source < member->geometry.size; source++)
        for (struct peer *peer = &member->peers[source]; peer->first;) {
            if (peer->first->state == ADMITTED) free(peer->first->data);
            inbox_remove(member, source, &peer->first);
        }
}
