#include "fold.h"

/* The loader picks the widest vectors that the CPU has. On Arm, NEON is always there. Sanitizers
 * cannot run that early, and musl lacks the mechanism. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__SANITIZE_ADDRESS__)
#define WIDEST __attribute__((target_clones("avx2", "default")))
#else
#define WIDEST
#endif

/* Vectorising these loops reorders nothing: each element is folded on its own. */
#define DEFINE(name, type, expression)                                                 \
    WIDEST                                                                             \
    static void name(void *out, const void *left, const void *right, size_t bytes) {   \
        for (size_t i = 0; i < bytes / sizeof(type); i++) {                            \
            type a = ((const type *)left)[i], b = ((const type *)right)[i];            \
            ((type *)out)[i] = (type)(expression);                                     \
        }                                                                              \
    }

/* Signed integers are summed as unsigned ones, which wrap as numpy's do. */
#define INTEGERS(bits)                                 \
    DEFINE(sum_u##bits, uint##bits##_t, a + b)         \
    DEFINE(min_u##bits, uint##bits##_t, a < b ? a : b) \
    DEFINE(max_u##bits, uint##bits##_t, a > b ? a : b) \
    DEFINE(min_i##bits, int##bits##_t, a < b ? a : b)  \
    DEFINE(max_i##bits, int##bits##_t, a > b ? a : b)

/* A NaN on either side wins, as in np.minimum and np.maximum. Of two NaNs the left one does: a bare
 * a + b would leave that to the compiler, which may choose differently for a loop's last elements. */
#define FLOATS(bits, type)                             \
    DEFINE(sum_f##bits, type, a + (a != a ? a : b))    \
    DEFINE(min_f##bits, type, a < b || a != a ? a : b) \
    DEFINE(max_f##bits, type, a > b || a != a ? a : b)

INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)
FLOATS(32, float)
FLOATS(64, double)

static const struct {
    uint16_t dtype;
    fold_fn *by_operation[MAX + 1];
} FOLDS[] = {
    {DTYPE('f', 4), {sum_f32, min_f32, max_f32}}, {DTYPE('f', 8), {sum_f64, min_f64, max_f64}},
    {DTYPE('i', 1), {sum_u8, min_i8, max_i8}},    {DTYPE('u', 1), {sum_u8, min_u8, max_u8}},
    {DTYPE('i', 2), {sum_u16, min_i16, max_i16}}, {DTYPE('u', 2), {sum_u16, min_u16, max_u16}},
    {DTYPE('i', 4), {sum_u32, min_i32, max_i32}}, {DTYPE('u', 4), {sum_u32, min_u32, max_u32}},
    {DTYPE('i', 8), {sum_u64, min_i64, max_i64}}, {DTYPE('u', 8), {sum_u64, min_u64, max_u64}},
    {DTYPE('c', 8), {sum_f32, NULL, NULL}},       {DTYPE('c', 16), {sum_f64, NULL, NULL}},
};

fold_fn *fold_for(enum operation operation, uint16_t dtype) {
    for (size_t i = 0; operation <= MAX && i < sizeof FOLDS / sizeof *FOLDS; i++)
        if (FOLDS[i].dtype == dtype) return FOLDS[i].by_operation[operation];
    return NULL;
}
