#include "relay.h"

#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

static struct lane *lane_in(struct relay *relay, uint32_t page, uint32_t source) {
    return lane_of(relay->pages[page], source);
}

bool relay_due(struct relay *relay, uint32_t source) {
    /* Pairs with round_release: sees the slot. */
    uint64_t released =
        atomic_load_explicit(&lane_in(relay, source, source)->counter, memory_order_acquire);
    /* An honest member is at most two rounds ahead of what has been delivered. */
    uint64_t ahead = released - relay->delivered[source];
    return ahead == 1 || ahead == 2;
}

size_t relay_copy(struct relay *relay, uint32_t source) {
    struct geometry geometry = relay->geometry;
    uint64_t round = relay->delivered[source] + 1; /* the next one, never simply the newest */
    const struct slot *slot = slot_of(relay->pages[source], geometry, source, round);
    uint32_t claimed = *(const volatile uint32_t *)&slot->stamp.payload_bytes; /* read it once */
    size_t bytes = sizeof *slot + (claimed < geometry.slot_bytes ? claimed : geometry.slot_bytes);
    for (uint32_t target = 0; target < geometry.size; target++)
        if (target != source) memcpy(slot_of(relay->pages[target], geometry, source, round), slot, bytes);
    return bytes;
}

void relay_forward(struct relay *relay, uint32_t source) {
    uint64_t round = ++relay->delivered[source];
    for (uint32_t target = 0; target < relay->geometry.size; target++) {
        if (target == source) continue;
        struct lane *copy = lane_in(relay, target, source);
        /* Pairs with has_released: makes the copied slot visible. */
        atomic_store_explicit(&copy->counter, round, memory_order_release);
    }
    wake_fence();
    doors_tell_of_round(relay->doors, relay->geometry.size, source);
}

static uint64_t activity_of(struct relay *relay, uint32_t source) {
    /* Pairs with announce in channel.c: sees the counter that rose. */
    return atomic_load_explicit(&relay->pages[source]->activity, memory_order_acquire);
}

bool relay_has_traffic(struct relay *relay, uint32_t source) {
    uint64_t before = relay->activity[source];
    return (relay->activity[source] = activity_of(relay, source)) != before;
}

static void carry_flows(struct relay *relay, uint32_t source) {
    for (uint32_t target = 0; target < relay->geometry.size; target++) {
        if (!relay_flow_due(relay, source, target)) continue;
        relay_flow_copy(relay, source, target);
        relay_flow_forward(relay, source, target);
    }
}

static bool has_work(void *subject) {
    struct relay *relay = subject;
    for (uint32_t source = 0; source < relay->geometry.size; source++)
        if (relay_due(relay, source) || activity_of(relay, source) != relay->activity[source])
            return true;
    return false;
}

static void announce_asleep(struct relay *relay, uint32_t asleep) {
    for (uint32_t rank = 0; rank < relay->geometry.size; rank++)
        atomic_store_explicit(&relay->pages[rank]->relay_asleep, asleep, memory_order_relaxed);
}

/* A futex is one word in one page, and any member must be able to wake us: hence an eventfd. */
static void sleep_until_woken(struct relay *relay) {
    announce_asleep(relay, 1);
    wake_fence();
    if (!has_work(relay)) {
        poll(&(struct pollfd){.fd = relay->wake_fd, .events = POLLIN}, 1, -1);
        eventfd_read(relay->wake_fd, &(eventfd_t){0});
    }
    announce_asleep(relay, 0);
}

static void *run(void *subject) {
    struct relay *relay = subject;
    /* Spinning would hold the very core that the member we have just served may need. */
    struct patience patience = {.spin = false};
    while (!atomic_load(&relay->stopping)) {
        if (!linger(&patience, has_work, relay)) sleep_until_woken(relay);
        for (uint32_t source = 0; source < relay->geometry.size; source++) {
            if (relay_has_traffic(relay, source)) carry_flows(relay, source);
            if (!relay_due(relay, source)) continue;
            relay_copy(relay, source);
            relay_forward(relay, source);
        }
    }
    return NULL;
}

/* A member sleeps on a futex, and so cannot watch its sockets meanwhile. */
static void *knock(void *subject) {
    struct relay *relay = subject;
    struct epoll_event event = {EPOLLIN, {.u32 = MAX_RANKS}};
    epoll_ctl(relay->knock_fd, EPOLL_CTL_ADD, relay->wake_fd, &event);
    while (!atomic_load(&relay->stopping))
        if (epoll_wait(relay->knock_fd, &event, 1, -1) > 0 && event.data.u32 < relay->geometry.size)
            door_knock(&relay->doors[event.data.u32], AWAITS_BYTES);
    return NULL;
}

int relay_start(struct relay *relay) {
    /* The thread inherits this mask, so signals go to threads that can act on them. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(&relay->thread, NULL, relay->knock_fd < 0 ? run : knock, relay);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!error) pthread_setname_np(relay->thread, "meshd-relay");
    return error;
}

void relay_stop(struct relay *relay) {
    atomic_store(&relay->stopping, true);
    eventfd_write(relay->wake_fd, 1);
    pthread_join(relay->thread, NULL);
}
