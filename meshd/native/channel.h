/* A channel: an ordered stream of bytes from one rank to another, through a circular buffer.
 * None of these blocks. */
#pragma once

#include <string.h>

#include "member.h"

/* The sender's end. */
int channel_open(struct member *, uint32_t to); /* 0, or an errno. Before the first write */
size_t channel_room(struct member *, uint32_t to, size_t wanted);
void channel_write(struct member *, uint32_t to, const void *bytes, size_t count); /* NULL pads */
void channel_release(struct member *, uint32_t to);
bool channel_is_empty(struct member *, uint32_t to); /* as far as its room has been handed back */

/* The receiver's end. */
size_t channel_available(struct member *, uint32_t source);
void channel_read(struct member *, uint32_t source, void *bytes, size_t count); /* NULL skips */
void channel_peek(struct member *, uint32_t source, void *bytes, size_t count);
void channel_hand_back(struct member *, uint32_t source); /* the room of all that has been read */

/* Our counters towards that rank, and its towards us as far as they have reached us. */
struct flow *flow_to(struct member *, uint32_t rank);
struct flow *flow_from(struct member *, uint32_t rank);

/* A stream's byte number `at` is at `at` modulo the buffer's size. */
static inline void circle_put(unsigned char *circle, size_t size, uint64_t at, const void *bytes,
                              size_t count) {
    size_t offset = at & (size - 1), first = count < size - offset ? count : size - offset;
    memcpy(circle + offset, bytes, first);
    if (first < count) memcpy(circle, (const char *)bytes + first, count - first);
}
static inline void circle_get(const unsigned char *circle, size_t size, uint64_t at, void *bytes,
                              size_t count) {
    size_t offset = at & (size - 1), first = count < size - offset ? count : size - offset;
    memcpy(bytes, circle + offset, first);
    if (first < count) memcpy((char *)bytes + first, circle, count - first);
}
