/* A large fold on a direct link, shared out by element. Each rank folds one part of every chunk, in
 * rank order, so the bits are the same and a member's work does not grow with the group.
 *
 * A slot has a part for each rank. Its owner's part holds the result for the chunk before, and every
 * other part holds input for that rank. So n chunks take n + 1 rounds. */
#pragma once

#include "round.h"

void shared_fold_fill(struct member *, struct collective *, struct slot *);
/* Puts our result for the chunk before into the next slot, where fresh pages lack it. */
void shared_fold_restore_result(struct member *, struct collective *);
bool shared_fold_finish_round(struct member *, struct collective *); /* true after the last one */
