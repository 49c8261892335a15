#include "transfer.h"

#include <unistd.h>

#include "channel.h"
#include "wire.h"

#define LEAST_SWAPPED_LOAN_BYTES (32u << 10) /* below it, a system call costs more than a copy */

static bool may_lend(struct member *member, uint32_t to) {
    return to != member->rank && !member->geometry.relayed && !line_to(member, to) &&
           !atomic_load_explicit(&flow_from(member, to)->cannot_borrow, memory_order_relaxed);
}

/* A loan lasts until the receiver has come by. That costs nothing if the message would not fit the
 * channel anyway, or if we are waiting for that rank ourselves. */
static bool is_worth_lending(struct transfer *transfer) {
    return transfer->bytes > transfer->member->geometry.channel_bytes ||
           (transfer->to == transfer->source && transfer->bytes >= LEAST_SWAPPED_LOAN_BYTES);
}

int transfer_begin(struct transfer *transfer) {
    struct member *member = transfer->member;
    transfer->written_bytes = 0;
    transfer->begun = transfer->unreleased = transfer->receive_is_next = false;
    if (transfer->source != NOBODY) transfer->link = &member->peers[transfer->source].first;
    if (transfer->to == NOBODY) return 0;
    transfer->bytes = payload_bytes(&transfer->envelope);
    transfer->envelope.label.is_lent = is_worth_lending(transfer) && may_lend(member, transfer->to);
    return transfer->to == member->rank ? 0 : channel_open(member, transfer->to);
}

/* Sending. Whatever is released ends on a multiple of MESSAGE_ALIGNMENT. */

static bool is_lent(struct transfer *transfer) { return transfer->envelope.label.is_lent; }

static size_t bytes_left(struct transfer *transfer) {
    return is_lent(transfer) ? sizeof(struct loan) : transfer->bytes - transfer->written_bytes;
}

static size_t room_to_fill(struct transfer *transfer) {
    struct member *member = transfer->member;
    size_t head = transfer->begun ? 0 : envelope_bytes(&transfer->envelope.label);
    size_t wanted = head + bytes_left(transfer);
    size_t most = member->geometry.channel_bytes / 4; /* so that the other can read meanwhile */
    wanted = wanted < most ? wanted + padding_after(wanted) : most;
    return channel_room(member, transfer->to, wanted) >= wanted ? wanted : 0;
}

/* A send to another host lasts until the system has all of it, or the rest would wait for us. */
static bool is_all_released(struct transfer *transfer) {
    return transfer->begun && !transfer->unreleased && !is_lent(transfer) && !bytes_left(transfer);
}

static bool can_send(struct transfer *transfer) {
    if (transfer->to == NOBODY) return false;
    if (transfer->to == transfer->member->rank) return !inbox_is_full(transfer->member);
    if (transfer->unreleased) return true;
    if (is_all_released(transfer)) return line_is_flushed(transfer->member, transfer->to);
    return transfer->begun && is_lent(transfer) ? channel_is_empty(transfer->member, transfer->to)
                                                : room_to_fill(transfer);
}

static void fill(struct transfer *transfer) {
    struct member *member = transfer->member;
    size_t room = room_to_fill(transfer), left = bytes_left(transfer);
    if (!transfer->begun) {
        size_t head = envelope_bytes(&transfer->envelope.label);
        channel_write(member, transfer->to, &transfer->envelope, head);
        room -= head;
    }
    size_t count = left < room ? left : room;
    if (is_lent(transfer)) {
        struct loan loan = {(uint64_t)getpid(), (uintptr_t)transfer->payload};
        channel_write(member, transfer->to, &loan, count);
    } else if (count) {
        channel_write(member, transfer->to, transfer->payload + transfer->written_bytes, count);
        transfer->written_bytes += count;
    }
    channel_write(member, transfer->to, NULL, room - count);
    transfer->begun = true;
}

static void end_send(struct transfer *transfer) {
    transfer->member->peers[transfer->to].messages_sent++;
    transfer->to = NOBODY;
}

static enum outcome send_act(struct transfer *transfer) {
    struct member *member = transfer->member;
    if (transfer->to == member->rank) {
        if (inbox_post(member, &transfer->envelope, transfer->payload)) end_send(transfer);
        return RELEASED;
    }
    if (!transfer->unreleased && transfer->begun && is_lent(transfer)) {
        transfer->envelope.label.is_lent = false;
        if (may_lend(member, transfer->to)) end_send(transfer); /* or else it must be copied */
        return RELEASED;
    }
    if (is_all_released(transfer)) {
        end_send(transfer);
        return RELEASED;
    }
    if (!transfer->unreleased) {
        fill(transfer);
        transfer->unreleased = true;
        return FILLED;
    }
    channel_release(member, transfer->to);
    transfer->unreleased = false;
    transfer->receive_is_next = true;
    if (is_all_released(transfer) && line_is_flushed(member, transfer->to)) end_send(transfer);
    return RELEASED;
}

/* Receiving. */

static bool matches(const struct label *ours, const struct label *theirs) {
    return ours->tag == theirs->tag && ours->step == theirs->step &&
           ours->context == theirs->context && ours->phase == theirs->phase;
}

static struct letter *find(struct transfer *transfer) {
    while (*transfer->link && !matches(&transfer->envelope.label, &(*transfer->link)->label))
        transfer->link = &(*transfer->link)->next;
    return *transfer->link;
}

static bool can_receive(struct transfer *transfer) {
    if (transfer->source == NOBODY) return false;
    struct letter *letter = find(transfer);
    bool is_arriving = letter == transfer->member->peers[transfer->source].arriving;
    return (letter && (letter->state != CLAIMED || !is_arriving)) ||
           inbox_can_take_in(transfer->member, transfer->source);
}

static enum outcome receive_act(struct transfer *transfer) {
    struct member *member = transfer->member;
    struct peer *peer = &member->peers[transfer->source];
    struct letter *letter = transfer_found(transfer);
    if (letter && letter->state != CLAIMED) return FOUND;
    if (!letter || letter == peer->arriving) inbox_take_in(member, transfer->source);
    if (letter && letter != peer->arriving) {
        inbox_remove(member, transfer->source, transfer->link);
        peer->messages_received++;
        transfer->source = NOBODY;
    }
    transfer->receive_is_next = false;
    return FOLDED;
}

void transfer_accept(struct transfer *transfer, void *out) {
    inbox_claim(transfer->member, transfer->source, transfer_found(transfer), out);
}

void transfer_decline(struct transfer *transfer) { transfer->source = NOBODY; }

/* Both. */

static bool is_over(struct transfer *transfer) {
    return transfer->to == NOBODY && transfer->source == NOBODY;
}

static enum outcome act(struct transfer *transfer) {
    if (transfer->receive_is_next && !transfer->unreleased && can_receive(transfer))
        return receive_act(transfer);
    if (can_send(transfer)) return send_act(transfer);
    if (can_receive(transfer)) return receive_act(transfer);
    return is_over(transfer) ? DONE : TIMED_OUT;
}

enum outcome transfer_act(struct transfer *list) {
    /* Every message sets out before we spend time on copying one in. */
    for (struct transfer *transfer = list; list->next && transfer; transfer = transfer->next)
        if ((!transfer->begun || transfer->unreleased) && can_send(transfer)) return send_act(transfer);
    enum outcome all = DONE;
    for (struct transfer *transfer = list; transfer; transfer = transfer->next) {
        enum outcome outcome = act(transfer);
        if (outcome == TIMED_OUT)
            all = TIMED_OUT;
        else if (outcome != DONE)
            return outcome;
    }
    return all;
}

struct transfer *transfer_finder(struct transfer *list) {
    for (struct transfer *transfer = list; transfer; transfer = transfer->next) {
        struct letter *letter = transfer->source == NOBODY ? NULL : find(transfer);
        if (letter && letter->state != CLAIMED) return transfer;
    }
    return NULL;
}

uint32_t transfer_lacking(void *list) {
    uint32_t reasons = 0;
    for (struct transfer *transfer = list; transfer; transfer = transfer->next) {
        if (can_send(transfer) || can_receive(transfer)) return 0;
        if (!is_over(transfer)) reasons |= transfer->to == NOBODY ? AWAITS_BYTES : AWAITS_ROOM;
    }
    return reasons;
}

static bool is_worth_spinning(struct transfer *transfer) {
    struct member *member = transfer->member;
    if (member->geometry.relayed) return member->patience.spin;
    for (; transfer; transfer = transfer->next) {
        uint32_t awaited = transfer->source == NOBODY ? transfer->to : transfer->source;
        if (awaited != NOBODY && member_shares_core(member, awaited)) return false;
    }
    return true;
}

enum outcome transfer_run(struct transfer *transfer, int64_t bound_ns, int64_t *deadline_ns) {
    struct member *member = transfer->member;
    for (;;) {
        enum outcome outcome = transfer_act(transfer);
        if (outcome == DONE || outcome == FOUND) return outcome;
        if (outcome != TIMED_OUT) {
            *deadline_ns = 0;
            continue;
        }
        member->patience.spin = is_worth_spinning(transfer);
        struct need need = {.lacking = transfer_lacking, .subject = transfer};
        if ((outcome = member_await(member, need, bound_ns, deadline_ns)) != DONE) return outcome;
    }
}
