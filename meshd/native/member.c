#include "member.h"

#include <sched.h>
#include <sys/eventfd.h>

#include "inbox.h"
#include "wire.h"

/* Members that compute side by side finish a little apart, and a core that has gone idle takes long
 * to wake. So one with a core of its own stays awake for this long. */
#define KEEP_CORE_NS 1000000

void page_format(struct page *page, struct geometry geometry, uint64_t round) {
    page->header = (struct header){PAGE_MAGIC, LAYOUT_VERSION};
    for (uint32_t rank = 0; rank < geometry.size; rank++)
        atomic_init(&lane_of(page, rank)->counter, round);
}

void member_note_core(struct member *member) {
    int32_t core = sched_getcpu();
    if (core == member->core) return;
    atomic_store_explicit(&lane_of(own_page(member), member->rank)->core, member->core = core,
                          memory_order_relaxed);
}

void member_wake_relay(struct member *member) {
    if (atomic_load_explicit(&own_page(member)->relay_asleep, memory_order_relaxed))
        eventfd_write(member->relay_fd, 1);
}

bool member_shares_core(struct member *member, uint32_t rank) {
    if (line_to(member, rank)) return false;
    struct lane *lane = lane_of(member->pages[rank], rank);
    return atomic_load_explicit(&lane->core, memory_order_relaxed) == member->core;
}

struct waiter {
    struct member *member;
    struct need need;
};

static bool can_drain(struct member *member, struct need need) {
    return !need.leaves_channels && inbox_can_drain(member);
}

/* Whoever may empty the channels also serves the wire at once. */
static bool stirs(struct member *member, struct need need) {
    return member->wire && (need.leaves_channels ? wire_has_news(member) : wire_pump(member));
}

/* A message that is half in is worth staying awake for. A new one is left in its channel until we
 * would sleep, since its receive may come first and save a copy. */
static bool has_something_to_do(void *subject) {
    struct waiter *waiter = subject;
    return !waiter->need.lacking(waiter->need.subject) || stirs(waiter->member, waiter->need) ||
           (waiter->member->letters_filling && can_drain(waiter->member, waiter->need));
}

static bool has_anything_to_do(void *subject) {
    struct waiter *waiter = subject;
    return !waiter->need.lacking(waiter->need.subject) || stirs(waiter->member, waiter->need) ||
           can_drain(waiter->member, waiter->need);
}

static bool stay_awake(struct member *member, struct need need) {
    struct waiter waiter = {member, need};
    if (linger(&member->patience, has_something_to_do, &waiter)) return true;
    return member->patience.spin && !need.at_rest && !member->timed_out &&
           yield_until(&member->patience, KEEP_CORE_NS, has_anything_to_do, &waiter);
}

static enum outcome sleep_at_door(struct member *member, struct need need, int64_t *deadline_ns) {
    struct door *door = &member->doors[member->rank];
    enum outcome outcome = DONE;
    for (uint32_t reasons; outcome == DONE && (reasons = need.lacking(need.subject));) {
        uint32_t heard = bell_read(&door->bell);
        atomic_store_explicit(&door->awaited, reasons | AWAITS_BYTES, memory_order_relaxed);
        wake_fence();
        wire_ask_for_knock(member);
        if (atomic_load_explicit(&own_page(member)->closed, memory_order_relaxed))
            outcome = CLOSED;
        else if (can_drain(member, need) || stirs(member, need))
            break;
        else if (need.lacking(need.subject) == reasons)
            outcome = bell_sleep(&door->bell, heard, *deadline_ns);
    }
    atomic_store_explicit(&door->awaited, 0, memory_order_relaxed);
    return outcome;
}

static enum outcome sleep_timed(struct member *member, struct need need, int64_t bound_ns,
                                int64_t *deadline_ns) {
    int64_t began_ns = now_ns();
    if (*deadline_ns == 0) *deadline_ns = bound_ns == FOREVER ? FOREVER : began_ns + bound_ns;
    if (need.at_rest) return sleep_at_door(member, need, deadline_ns);

    struct page *page = own_page(member);
    atomic_store_explicit(&page->asleep_since_ns, began_ns, memory_order_relaxed);
    enum outcome outcome = sleep_at_door(member, need, deadline_ns);
    atomic_store_explicit(&page->asleep_since_ns, 0, memory_order_relaxed);
    atomic_fetch_add(&page->slept_ns, (uint64_t)(now_ns() - began_ns));
    return outcome;
}

bool member_drain(struct member *member) {
    bool has_news = wire_pump(member);
    return inbox_drain(member) || has_news;
}

enum outcome member_await(struct member *member, struct need need, int64_t bound_ns,
                          int64_t *deadline_ns) {
    if (bound_ns == 0) return member_drain(member) ? DONE : TIMED_OUT;
    enum outcome outcome = DONE;
    if (!stay_awake(member, need)) outcome = sleep_timed(member, need, bound_ns, deadline_ns);
    member->timed_out = outcome == TIMED_OUT;
    if (need.leaves_channels) return outcome;
    if (outcome == DONE && need.lacking(need.subject) && inbox_drain(member)) *deadline_ns = 0;
    return outcome;
}
