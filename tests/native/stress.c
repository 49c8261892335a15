/* Drives the ring, rounds, channels and relay from threads, so that the sanitizers can see both sides.
 * Usage: stress ring|holds|{direct,relay}-{rounds,messages} */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "relay.h"
#include "ring.h"
#include "round.h"
#include "transfer.h"

#define REQUIRE(condition)                                                  \
    do {                                                                    \
        if (!(condition)) {                                                 \
            fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition); \
            exit(1);                                                        \
        }                                                                   \
    } while (0)

enum { THREADS = 3, TICKETS = 20000, HOLDS = 3000, COLLECTIVES = 3000, MAX_WORDS = 200 };
enum { MESSAGES = 3000, MAX_MESSAGE_WORDS = 3000, CHANNEL_BYTES = 4096 };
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
        nodes[i] = (struct node){ring, i, first, -1, {.spin = i % 2}, 0, NULL};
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

static void *take_steps(void *subject) {
    struct node *node = subject;
    struct ticket grant;
    for (uint64_t step = 0; ring_take(node, &grant, now_ns() + PATIENT_NS) == DONE;) {
        for (enum permit permit; (permit = ring_begin_step(node, step)) != GRANT_OVER;)
            step += permit == MAY_STEP;
        ring_complete(node, grant.number, (struct completion){(uint32_t)step, 0});
    }
    return NULL;
}

/* A node that steps as fast as it can must stop exactly where each hold has put its limit. */
static void stress_holds(void) {
    struct ring *ring = zeroed(sizeof *ring);
    ring_format(ring, 0);
    struct node node = {.ring = ring, .completion_fd = -1};
    pthread_t thread;
    pthread_create(&thread, NULL, take_steps, &node);
    struct patience patience = {0};
    for (uint32_t ticket = 0; ticket < HOLDS; ticket++) {
        ring_publish(ring, (struct ticket){ticket, 0, 0, NO_LIMIT - 1});
        usleep(ticket % 20);
        uint64_t limit = ring_hold(ring);
        ring_lower_limit(ring, ticket, limit);
        ring_end_hold(ring);
        struct completion completion;
        REQUIRE(ring_await(ring, ticket, &patience, now_ns() + PATIENT_NS) == DONE);
        REQUIRE(ring_collect(ring, ticket, &completion) && completion.result == (uint32_t)limit);
    }
    ring_close(ring);
    pthread_join(thread, NULL);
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
        if (step % 2 && !member->geometry.relayed) sum.part_bytes = member->geometry.slot_bytes / 4;
        REQUIRE(collective_run(member, &sum, PATIENT_NS, &(int64_t){0}) == DONE);
        for (uint32_t i = 0; i < count; i++)
            REQUIRE(words[i] == (step + i) * (THREADS * (THREADS + 1) / 2));
        sometimes_pause(&seed);
    }
    return NULL;
}

static uint32_t words_in(uint32_t step) { return step % 10 ? step % 50 : step % MAX_MESSAGE_WORDS; }

static void transfer_words(struct member *member, uint32_t step, uint32_t to, uint32_t source) {
    uint32_t sent[MAX_MESSAGE_WORDS], received[MAX_MESSAGE_WORDS], count = words_in(step);
    for (uint32_t i = 0; i < count; i++) sent[i] = (step + i) * (member->rank + 1);
    struct transfer transfer = {
        .member = member, .to = to, .source = source, .payload = (unsigned char *)sent,
        .envelope = {{.step = step, .dtype = DTYPE('u', 4), .ndim = 1}, {count}}};
    REQUIRE(transfer_begin(&transfer) == 0);
    for (enum outcome outcome; (outcome = transfer_run(&transfer, PATIENT_NS, &(int64_t){0})) != DONE;) {
        REQUIRE(outcome == FOUND && transfer_found(&transfer)->shape[0] == count);
        transfer_accept(&transfer, received);
    }
    for (uint32_t i = 0; source != NOBODY && i < count; i++)
        REQUIRE(received[i] == (step + i) * (source + 1));
}

/* Messages go one way round, so only a channel's own counters order its sender after its receiver. */
static void *pass_messages(void *subject) {
    struct member *member = subject;
    unsigned seed = member->rank;
    uint32_t to = member->rank + 1 < THREADS ? member->rank + 1 : NOBODY, source = member->rank - 1;
    for (uint32_t step = 0; step < MESSAGES; step++) {
        transfer_words(member, step, to, source);
        sometimes_pause(&seed);
    }
    /* And now all send first, which works only if each empties its channels while it waits. */
    for (uint32_t step = 0; step < MESSAGES; step += 10) {
        transfer_words(member, step, (member->rank + 1) % THREADS, NOBODY);
        transfer_words(member, step, NOBODY, (member->rank + THREADS - 1) % THREADS);
    }
    return NULL;
}

static void stress_group(void *(*work)(void *), bool relayed) {
    static struct relay relay;
    static struct member members[THREADS];
    static struct carried carried[THREADS * THREADS];
    static struct door doors[THREADS];
    pthread_t threads[THREADS];
    struct geometry geometry = {THREADS, 2 * LINE, CHANNEL_BYTES, relayed}; /* so most take turns */
    relay = (struct relay){.geometry = geometry, .doors = doors, .carried = carried, .knock_fd = -1,
                           .wake_fd = relayed ? eventfd(0, EFD_NONBLOCK) : -1};
    for (int rank = 0; rank < THREADS; rank++) {
        page_format(relay.pages[rank] = zeroed(page_span_bytes(geometry)), geometry, 0);
        relay.page_fds[rank] = -1;
    }
    REQUIRE(!relayed || relay_start(&relay) == 0);
    for (uint32_t rank = 0; rank < THREADS; rank++) {
        members[rank] = (struct member){.geometry = geometry, .rank = rank, .doors = doors,
                                        .page_fd = -1, .relay_fd = relay.wake_fd,
                                        .max_inbox_bytes = 8 * CHANNEL_BYTES};
        for (uint32_t other = 0; other < THREADS; other++)
            members[rank].pages[other] = relay.pages[relayed ? rank : other];
        pthread_create(&threads[rank], NULL, work, &members[rank]);
    }
    for (int rank = 0; rank < THREADS; rank++) pthread_join(threads[rank], NULL);
    if (relayed) relay_stop(&relay);
    for (int rank = 0; rank < THREADS; rank++) {
        REQUIRE(members[rank].inbox_bytes == 0 && members[rank].letters_filling == 0);
        free(relay.pages[rank]);
    }
}

int main(int count, char **args) {
    REQUIRE(count == 2);
    const char *part = args[1];
    if (strcmp(part, "ring") == 0)
        stress_ring();
    else if (strcmp(part, "holds") == 0)
        stress_holds();
    else
        stress_group(strstr(part, "messages") ? pass_messages : run_collectives, strstr(part, "relay"));
    return 0;
}
