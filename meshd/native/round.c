#include "round.h"

#include <string.h>

#include "shared_fold.h"
#include "wire.h"

#define SHARED_FOLD_BYTES (256u << 10) /* of all ranks together; below it, one more round costs more */

static struct lane *lane_from(struct member *member, uint32_t rank) {
    return lane_of(member->pages[rank], rank);
}

void collective_plan(struct member *member, struct collective *collective) {
    struct geometry geometry = member->geometry;
    if (!collective->fold || geometry.relayed || geometry.size < 2 ||
        collective->bytes * geometry.size < SHARED_FOLD_BYTES)
        return;
    size_t most = geometry.slot_bytes / geometry.size / LINE * LINE;
    size_t even = (collective->bytes / geometry.size / LINE + 1) * LINE;
    collective->part_bytes = even < most ? even : most;
}

void collective_post_again(struct member *member, struct collective *collective) {
    collective->next = TO_FILL;
    if (collective->part_bytes) shared_fold_restore_result(member, collective);
}

static void round_fill(struct member *member, struct collective *collective) {
    struct stamp *stamp = &collective->stamp;
    size_t left = collective->bytes - collective->done_bytes, room = member->geometry.slot_bytes;
    stamp->round = member->round + 1;
    stamp->payload_bytes = (uint32_t)(left < room ? left : room);

    struct slot *slot = slot_of(own_page(member), member->geometry, member->rank, stamp->round);
    slot->stamp = *stamp;
    collective->paused = false;
    if (collective->part_bytes) {
        shared_fold_fill(member, collective, slot);
        return;
    }
    size_t bytes = stamp->operation != BROADCAST || stamp->root == member->rank ? stamp->payload_bytes : 0;
    if (bytes) memcpy(slot->payload, collective->in + collective->done_bytes, bytes);
    for (uint32_t rank = 0; member->wire && rank < member->geometry.size; rank++)
        member->wire->parts[rank] = (struct extent){slot->payload, rank == member->rank ? bytes : 0};
}

static void round_release(struct member *member) {
    struct lane *lane = lane_from(member, member->rank);
    member_note_core(member);
    /* Pairs with has_released and relay_due. Makes our slot visible, and tells them that we have
     * finished reading the round before, whose slots they may now overwrite. */
    atomic_store_explicit(&lane->counter, ++member->round, memory_order_release);
    wake_fence();
    if (member->geometry.relayed)
        member_wake_relay(member);
    else
        doors_tell_of_round(member->doors, member->geometry.size, member->rank);
    if (member->wire) wire_send_round(member);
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

uint32_t round_lacking(void *member) {
    int rank = round_missing(member);
    /* Nobody would write the rest of our slot once we have gone back to computing. */
    return rank >= 0 ? AWAITS_ROUND_OF((uint32_t)rank) : wire_is_flushed(member) ? 0 : AWAITS_ROOM;
}

const struct slot *round_slot(struct member *member, uint32_t rank) {
    return slot_of(member->pages[rank], member->geometry, rank, member->round);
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

/* Returns whether that was the collective's last round. */
static bool round_fold(struct member *member, struct collective *collective) {
    if (collective->part_bytes) return shared_fold_finish_round(member, collective);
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
    return (collective->done_bytes += bytes) == collective->bytes;
}

bool round_is_worth_spinning(struct member *member) {
    if (member->geometry.relayed) return member->patience.spin;
    for (uint32_t rank = 0; rank < member->geometry.size; rank++)
        if (!has_released(member, rank) && member_shares_core(member, rank)) return false;
    return true;
}

static enum outcome await_round(struct member *member, int64_t bound_ns, int64_t *deadline_ns) {
    member->patience.spin = round_is_worth_spinning(member);
    struct need need = {.lacking = round_lacking, .subject = member};
    return member_await(member, need, bound_ns, deadline_ns);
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
        if (round_lacking(member)) return TIMED_OUT;
        if (!stamps_agree(member, &collective->stamp)) return MISMATCH;
        collective->next = TO_FILL;
        return round_fold(member, collective) ? DONE : FOLDED;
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
