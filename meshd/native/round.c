#include "round.h"

#include <limits.h>
#include <sched.h>
#include <string.h>
#include <sys/eventfd.h>

static struct lane *lane_from(struct member *member, uint32_t rank) {
    return lane_of(member->pages[rank], member->geometry, rank);
}

static struct page *own_page(struct member *member) { return member->pages[member->rank]; }

void page_format(struct page *page, struct geometry geometry, uint64_t round) {
    page->header = (struct header){PAGE_MAGIC, LAYOUT_VERSION};
    for (uint32_t rank = 0; rank < geometry.size; rank++)
        atomic_init(&lane_of(page, geometry, rank)->counter, round);
}

void page_wake(struct page *page, struct geometry geometry) {
    for (uint32_t rank = 0; rank < geometry.size; rank++)
        bell_ring(&lane_of(page, geometry, rank)->bell, INT_MAX);
}

static void round_fill(struct member *member, struct collective *collective) {
    struct stamp *stamp = &collective->stamp;
    size_t left = collective->bytes - collective->done_bytes, room = member->geometry.slot_bytes;
    stamp->round = member->round + 1;
    stamp->payload_bytes = (uint32_t)(left < room ? left : room);

    struct slot *slot = slot_of(lane_from(member, member->rank), member->geometry, stamp->round);
    slot->stamp = *stamp;
    collective->paused = false;
    if (stamp->operation != BROADCAST || stamp->root == member->rank)
        memcpy(slot->payload, collective->in + collective->done_bytes, stamp->payload_bytes);
}

static bool a_peer_sleeps_on_us(struct member *member) {
    for (uint32_t rank = 0; rank < member->geometry.size; rank++)
        if (atomic_load_explicit(&member->pages[rank]->awaited, memory_order_relaxed) ==
            member->rank + 1)
            return true;
    return false;
}

static void round_release(struct member *member) {
    struct lane *lane = lane_from(member, member->rank);
    atomic_store_explicit(&lane->core, member->core = sched_getcpu(), memory_order_relaxed);
    /* Pairs with has_released and relay_due. Makes our slot visible, and tells them that we have
     * finished reading the round before, whose slots they may now overwrite. */
    atomic_store_explicit(&lane->counter, ++member->round, memory_order_release);
    wake_fence();
    if (member->relay_fd < 0) {
        if (a_peer_sleeps_on_us(member)) bell_ring(&lane->bell, INT_MAX);
    } else if (atomic_load_explicit(&own_page(member)->relay_asleep, memory_order_relaxed)) {
        eventfd_write(member->relay_fd, 1);
    }
}

/* We never read our own lane back: that would pull its lines away from those who need them. */
static bool has_released(struct member *member, uint32_t rank) {
    if (rank == member->rank) return true;
    struct lane *lane = lane_from(member, rank);
    /* Pairs with round_release or relay_forward: sees that rank's slot. */
    return atomic_load_explicit(&lane->counter, memory_order_acquire) >= member->round;
}

int round_missing(struct member *member) {
    /* From the top: the relay delivers in rank order, so one sleep usually covers all ranks. */
    for (uint32_t rank = member->geometry.size; rank-- > 0;)
        if (!has_released(member, rank)) return (int)rank;
    return -1;
}

const struct slot *round_slot(struct member *member, uint32_t rank) {
    return slot_of(lane_from(member, rank), member->geometry, member->round);
}

static bool stamps_agree(struct member *member, const struct stamp *ours) {
    for (uint32_t rank = 0; rank < member->geometry.size; rank++) {
        if (rank == member->rank) continue;
        const struct slot *slot = round_slot(member, rank);
        __builtin_prefetch(slot->payload);
        if (memcmp(&slot->stamp, ours, sizeof *ours)) return false;
    }
    return true;
}

static const void *part_of(struct member *member, struct collective *collective, uint32_t rank) {
    /* In place, `in` has been overwritten once ranks 0 and 1 are folded. */
    bool intact = !collective->paused && (rank < 2 || collective->in != collective->out);
    return rank == member->rank && intact ? collective->in + collective->done_bytes
                                          : round_slot(member, rank)->payload;
}

static void round_fold(struct member *member, struct collective *collective) {
    const struct stamp *stamp = &collective->stamp;
    uint32_t size = member->geometry.size, bytes = stamp->payload_bytes;
    unsigned char *out = collective->out + collective->done_bytes;
    if (stamp->operation == BROADCAST) {
        memmove(out, part_of(member, collective, stamp->root), bytes);
    } else if (collective->fold && size > 1) {
        const void *so_far = part_of(member, collective, 0);
        for (uint32_t rank = 1; rank < size; rank++, so_far = out)
            collective->fold(out, so_far, part_of(member, collective, rank), bytes);
    } else {
        for (uint32_t rank = 0; rank < size; rank++)
            memmove(out + rank * collective->bytes, round_slot(member, rank)->payload, bytes);
    }
    collective->done_bytes += bytes;
}

/* Yielding helps only if a member that we wait for wants our core. A relay always may. */
static bool is_worth_spinning(struct member *member) {
    if (member->relay_fd >= 0) return member->patience.spin;
    for (uint32_t rank = 0; rank < member->geometry.size; rank++)
        if (!has_released(member, rank) &&
            atomic_load_explicit(&lane_from(member, rank)->core, memory_order_relaxed) ==
                member->core)
            return false;
    return true;
}

static bool has_arrived(void *member) { return round_missing(member) < 0; }

static enum outcome await_round(struct member *member, int64_t bound_ns, int64_t *deadline_ns) {
    if (bound_ns == 0) return TIMED_OUT;
    member->patience.spin = is_worth_spinning(member);
    if (linger(&member->patience, has_arrived, member)) return DONE;
    int64_t began_ns = now_ns();
    if (*deadline_ns == 0) *deadline_ns = began_ns + bound_ns;

    struct page *page = own_page(member);
    enum outcome outcome = DONE;
    for (int rank; outcome == DONE && (rank = round_missing(member)) >= 0;) {
        bell_t *bell = &lane_from(member, (uint32_t)rank)->bell;
        uint32_t heard = bell_read(bell);
        atomic_store_explicit(&page->awaited, (uint32_t)rank + 1, memory_order_relaxed);
        wake_fence();
        if (atomic_load_explicit(&page->closed, memory_order_relaxed))
            outcome = CLOSED;
        else if (round_missing(member) == rank)
            outcome = bell_sleep(bell, heard, *deadline_ns);
    }
    atomic_store_explicit(&page->awaited, 0, memory_order_relaxed);
    atomic_fetch_add_explicit(&page->slept_ns, (uint64_t)(now_ns() - began_ns),
                              memory_order_relaxed);
    return outcome;
}

enum outcome collective_act(struct member *member, struct collective *collective) {
    switch (collective->next) {
    case TO_FILL:
        round_fill(member, collective);
        collective->next = TO_RELEASE;
        return FILLED;
    case TO_RELEASE:
        round_release(member);
        collective->next = TO_FOLD;
        return RELEASED;
    default:
        if (!has_arrived(member)) return TIMED_OUT;
        if (!stamps_agree(member, &collective->stamp)) return MISMATCH;
        round_fold(member, collective);
        collective->next = TO_FILL;
        return collective->done_bytes < collective->bytes ? FOLDED : DONE;
    }
}

enum outcome collective_run(struct member *member, struct collective *collective, int64_t bound_ns,
                            int64_t *deadline_ns) {
    for (;;) {
        enum outcome outcome = collective_act(member, collective);
        if (outcome == DONE || outcome == MISMATCH) return outcome;
        if (outcome != TIMED_OUT) {
            *deadline_ns = 0;
        } else if ((outcome = await_round(member, bound_ns, deadline_ns)) != DONE) {
            collective->paused = true;
            return outcome;
        }
    }
}
