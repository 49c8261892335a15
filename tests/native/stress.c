/* Drives the ring, rounds and relay from threads, so that the sanitizers can see both sides.
 * Usage: stress ring|direct|relay */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "relay.h"
#include "ring.h"
#include "round.h"

#define REQUIRE(condition)                                                  \
    do {                                                                    \
        if (!(condition)) {                                                 \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                        \
        }                                                                   \
    } while (0)

enum { THREADS = 3, TICKETS = 20000, COLLECTIVES = 3000, MAX_WORDS = 200 };
#define PATIENT_NS 20000000000 /* only a lost wake-up waits this long */

static void *zeroed(size_t bytes) { return memset(aligned_alloc(LINE, bytes), 0, bytes); }

/* Long enough for the others to fall asleep. */
static void sometimes_pause(unsigned *seed) {
    if (rand_r(seed) % 100 == 0) usleep(300);
}

static void *serve_tickets(void *subject) {
    struct node *node = subject;
    unsigned seed = node->index;
    struct ticket ticket;
    enum outcome outcome;
    while ((outcome = ring_take(node, &ticket, now_ns() + PATIENT_NS)) == DONE) {
        sometimes_pause(&seed);
        ring_complete(node, ticket.number, (struct completion){ticket.op + ticket.arg, 0});
    }
    REQUIRE(outcome == CLOSED);
    return NULL;
}

static void stress_ring(void) {
    uint32_t first = UINT32_MAX - TICKETS / 2; /* the numbers wrap half-way */
    struct ring *ring = zeroed(sizeof *ring);
    ring_format(ring, first);
    struct node nodes[THREADS];
    pthread_t threads[THREADS];
    for (uint32_t i = 0; i < THREADS; i++) {
        nodes[i] = (struct node){ring, i, first, -1, {.spin = i % 2}, 0};
        pthread_create(&threads[i], NULL, serve_tickets, &nodes[i]);
    }
    unsigned seed = 7;
    struct patience patience = {0};
    for (uint32_t next = first, oldest = first; next - first < TICKETS;) {
        for (unsigned burst = 1 + (unsigned)rand_r(&seed) % RING_ENTRIES; burst--; next++)
            ring_publish(ring, (struct ticket){next, 3, next * 5, NO_LIMIT});
        for (struct completion completion; oldest != next; oldest++) {
            REQUIRE(ring_await(ring, oldest, &patience, now_ns() + PATIENT_NS) == DONE);
            REQUIRE(ring_collect(ring, oldest, &completion) && completion.result == 3 + oldest * 5);
            sometimes_pause(&seed);
        }
    }
    ring_close(ring);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    free(ring);
}

static void *run_collectives(void *subject) {
    struct member *member = subject;
    unsigned seed = member->rank;
    for (uint32_t step = 0; step < COLLECTIVES; step++) {
        uint32_t words[MAX_WORDS], count = step % MAX_WORDS;
        for (uint32_t i = 0; i < count; i++) words[i] = (step + i) * (member->rank + 1);
        struct collective sum = {.stamp = {.step = step, .operation = SUM},
                                 .fold = fold_for(SUM, DTYPE('u', 4)),
                                 .in = (unsigned char *)words,
                                 .out = (unsigned char *)words,
                                 .bytes = count * sizeof *words};
        REQUIRE(collective_run(member, &sum, PATIENT_NS, &(int64_t){0}) == DONE);
        for (uint32_t i = 0; i < count; i++)
            REQUIRE(words[i] == (step + i) * (THREADS * (THREADS + 1) / 2));
        sometimes_pause(&seed);
    }
    return NULL;
}

static void stress_rounds(bool relayed) {
    static struct relay relay;
    static struct member members[THREADS];
    pthread_t threads[THREADS];
    relay.geometry = (struct geometry){THREADS, 2 * LINE}; /* most sums take several rounds */
    relay.wake_fd = relayed ? eventfd(0, EFD_NONBLOCK) : -1;
    for (int rank = 0; rank < THREADS; rank++)
        page_format(relay.pages[rank] = zeroed(page_bytes(relay.geometry)), relay.geometry, 0);
    REQUIRE(!relayed || relay_start(&relay) == 0);
    for (uint32_t rank = 0; rank < THREADS; rank++) {
        members[rank] =
            (struct member){.geometry = relay.geometry, .rank = rank, .relay_fd = relay.wake_fd};
        for (uint32_t other = 0; other < THREADS; other++)
            members[rank].pages[other] = relay.pages[relayed ? rank : other];
        pthread_create(&threads[rank], NULL, run_collectives, &members[rank]);
    }
    for (int rank = 0; rank < THREADS; rank++) pthread_join(threads[rank], NULL);
    if (relayed) relay_stop(&relay);
    for (int rank = 0; rank < THREADS; rank++) free(relay.pages[rank]);
}

int main(int count, char **args) {
    REQUIRE(count == 2);
    if (strcmp(args[1], "ring") == 0)
        stress_ring();
    else
        stress_rounds(strcmp(args[1], "relay") == 0);
    return 0;
}
