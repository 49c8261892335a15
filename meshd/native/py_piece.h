/* The memory that an MPI buffer specification names, for the commonest forms: a numpy array,
 * [array, datatype] and [array, count, datatype]. */
#pragma once

#include "binding.h"

struct run {
    int64_t offset, bytes;
};

/* A datatype, as typemaps.py writes it out. One whose elements touch has no runs. */
struct layout {
    int64_t bytes, extent, true_lb, true_ub, marks, is_basic, run_count;
    struct run runs[];
};

struct piece {
    PyObject *array, *layout_holder; /* borrowed. The second is NULL if the piece is in one stretch */
    const struct layout *layout;
    unsigned char *data;
    size_t bytes; /* when packed */
    uint64_t marks;
};

/* False, with no exception, for any other form, and for whatever Python would refuse. */
bool piece_of(PyObject *spec, bool writable, struct piece *);

/* Fills `packed` from the elements at `address`, or empties it into them. */
void copy_runs(unsigned char *packed, size_t bytes, intptr_t address, const struct run *, size_t count,
               int64_t extent, bool unpacks);

static inline void piece_copy(const struct piece *piece, unsigned char *packed, size_t bytes,
                              bool unpacks) {
    const struct layout *layout = piece->layout;
    copy_runs(packed, bytes, (intptr_t)piece->data, layout->runs, (size_t)layout->run_count,
              layout->extent, unpacks);
}
