/* Element-wise folds of two arrays. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum operation { SUM, MIN, MAX, GATHER, BROADCAST, BARRIER };

/* numpy's kind character and item size. */
#define DTYPE(kind, item_bytes) ((kind) << 8 | (item_bytes))

/* out[i] = left[i] op right[i]. `out` may be either of them. */
typedef void fold_fn(void *out, const void *left, const void *right, size_t bytes);

/* NULL where C has no portable type that rounds as numpy's does. */
fold_fn *fold_for(enum operation, uint16_t dtype);
