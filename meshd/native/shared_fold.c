#include "shared_fold.h"

#include <string.h>

#include "wire.h"

struct part {
    size_t in_array, in_slot, bytes;
};

static struct part part_of(struct collective *collective, size_t chunk_start, uint32_t rank) {
    size_t in_slot = rank * collective->part_bytes, start = chunk_start + in_slot;
    if (start >= collective->bytes) return (struct part){0, 0, 0};
    size_t left = collective->bytes - start;
    return (struct part){start, in_slot, left < collective->part_bytes ? left : collective->part_bytes};
}

void shared_fold_fill(struct member *member, struct collective *collective, struct slot *slot) {
    size_t chunk_bytes = member->geometry.size * collective->part_bytes;
    for (uint32_t rank = 0; rank < member->geometry.size; rank++) {
        struct part part = part_of(collective, collective->done_bytes, rank);
        if (rank != member->rank)
            memcpy(slot->payload + part.in_slot, collective->in + part.in_array, part.bytes);
        else if (collective->done_bytes) /* our result from the round before is there already */
            part = part_of(collective, collective->done_bytes - chunk_bytes, rank);
        else
            part.bytes = 0;
        if (member->wire)
            member->wire->parts[rank] = (struct extent){slot->payload + part.in_slot, part.bytes};
    }
}

void shared_fold_restore_result(struct member *member, struct collective *collective) {
    if (!collective->done_bytes) return;
    size_t chunk_bytes = member->geometry.size * collective->part_bytes;
    struct part part = part_of(collective, collective->done_bytes - chunk_bytes, member->rank);
    struct slot *next = slot_of(own_page(member), member->geometry, member->rank, member->round + 1);
    memcpy(next->payload + part.in_slot, collective->out + part.in_array, part.bytes);
}

static void collect_results(struct member *member, struct collective *collective, size_t chunk_start) {
    for (uint32_t rank = 0; rank < member->geometry.size; rank++) {
        struct part part = part_of(collective, chunk_start, rank);
        if (rank != member->rank)
            memcpy(collective->out + part.in_array, round_slot(member, rank)->payload + part.in_slot,
                   part.bytes);
    }
}

static const void *input_of(struct member *member, struct collective *collective, struct part part,
                            uint32_t rank) {
    return rank == member->rank ? collective->in + part.in_array
                                : round_slot(member, rank)->payload + part.in_slot;
}

static void fold_own_part(struct member *member, struct collective *collective) {
    struct part part = part_of(collective, collective->done_bytes, member->rank);
    /* Everybody has released this round, and so has finished with our slot for the next. */
    struct slot *next = slot_of(own_page(member), member->geometry, member->rank, member->round + 1);
    unsigned char *result = next->payload + part.in_slot;
    unsigned char *out = collective->out + part.in_array;
    const void *so_far = input_of(member, collective, part, 0);
    for (uint32_t rank = 1; rank < member->geometry.size; rank++) {
        /* The other cores still cache our slot, so it is quicker to fold in `out` and then copy.
         * But in place, `out` holds our input until our own rank's turn. */
        unsigned char *into = collective->in == collective->out && rank < member->rank ? result : out;
        collective->fold(into, so_far, input_of(member, collective, part, rank), part.bytes);
        so_far = into;
    }
    memcpy(result, out, part.bytes);
}

bool shared_fold_finish_round(struct member *member, struct collective *collective) {
    size_t chunk_bytes = member->geometry.size * collective->part_bytes;
    if (collective->done_bytes)
        collect_results(member, collective, collective->done_bytes - chunk_bytes);
    if (collective->done_bytes >= collective->bytes) return true;
    fold_own_part(member, collective);
    collective->done_bytes += chunk_bytes;
    return false;
}
