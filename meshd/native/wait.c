#include "wait.h"

#include <errno.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NS_PER_S 1000000000
#define SPIN_NS 10000
#define YIELD_NS 60000
#define LOOKS_PER_CLOCK_READ 16

/* A yield to a process that never yields back costs a whole time slice, where a sleeper would be
 * woken at once. One slow yield is usually just the daemon at work. After two close together we
 * go straight to sleep, for a multiple of the time lost. */
#define SLOW_YIELD_NS 1000000
#define CLOSE_TOGETHER_NS 5000000
#define SLOW_YIELD_PENALTY 8
#define MAX_PENALTY_NS 100000000

int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * NS_PER_S + now.tv_nsec;
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool spin(bool (*ready)(void *), void *subject) {
    for (int64_t end = 0;;) {
        for (int look = 0; look < LOOKS_PER_CLOCK_READ; look++) {
            if (ready(subject)) return true;
            relax();
        }
        int64_t now = now_ns();
        if (end == 0) end = now + SPIN_NS;
        if (now >= end) return false;
    }
}

static void note_slow_yield(struct patience *patience, int64_t began, int64_t now) {
    bool again = began - patience->yield_after_ns < CLOSE_TOGETHER_NS;
    int64_t penalty = again ? (now - began) * SLOW_YIELD_PENALTY : 0;
    patience->yield_after_ns = now + (penalty < MAX_PENALTY_NS ? penalty : MAX_PENALTY_NS);
}

bool linger(struct patience *patience, bool (*ready)(void *), void *subject) {
    if (patience->spin && spin(ready, subject)) return true;
    if (patience->settle_in) patience->settle_in(patience->listener);
    return yield_until(patience, YIELD_NS, ready, subject);
}

bool yield_until(struct patience *patience, int64_t most_ns, bool (*ready)(void *), void *subject) {
    int64_t now = now_ns(), end = now + most_ns;
    while (now < end && now >= patience->yield_after_ns) {
        if (ready(subject)) return true;
        int64_t before = now;
        sched_yield();
        now = now_ns();
        if (now - before > SLOW_YIELD_NS) note_slow_yield(patience, before, now);
    }
    return ready(subject);
}

enum outcome bell_sleep(bell_t *bell, uint32_t heard, int64_t deadline_ns) {
    /* FUTEX_WAIT_BITSET takes an absolute monotonic time, so a signal cannot extend the wait. */
    struct timespec at = {deadline_ns / NS_PER_S, deadline_ns % NS_PER_S};
    if (syscall(SYS_futex, bell, FUTEX_WAIT_BITSET, heard, deadline_ns == FOREVER ? NULL : &at,
                NULL, FUTEX_BITSET_MATCH_ANY) == 0)
        return DONE;
    return errno == ETIMEDOUT ? TIMED_OUT : errno == EINTR ? INTERRUPTED : DONE;
}

void bell_ring(bell_t *bell, int sleepers) {
    atomic_fetch_add_explicit(bell, 1, memory_order_release); /* pairs with bell_read */
    syscall(SYS_futex, bell, FUTEX_WAKE, sleepers, NULL, NULL, 0);
}
