/* A digest of an array's rows that can be taken in parts: the parts' sums add up to the whole's. */
#include "binding.h"

/* Each input bit changes about half of the output bits, and no two inputs share an output. */
static inline uint64_t scramble(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
}

static inline void add_word(uint64_t sums[2], uint64_t word, uint64_t position) {
    uint64_t mixed = scramble(word + (position + 1) * 0x9e3779b97f4a7c15u);
    sums[0] += mixed;
    sums[1] += (mixed ^ mixed >> 32 ^ position) * 0xd6e8feb86659fd93u;
}

PyObject *py_sum_of_rows(PyObject *module, PyObject *args) {
    Py_buffer rows;
    Py_ssize_t row_bytes;
    unsigned long long first_row;
    if (!PyArg_ParseTuple(args, "y*nK", &rows, &row_bytes, &first_row)) return NULL;
    uint64_t sums[2] = {0}, position = first_row * (uint64_t)((row_bytes + 7) / 8);
    for (Py_ssize_t start = 0; row_bytes > 0 && start <= rows.len - row_bytes; start += row_bytes) {
        const unsigned char *at = (const unsigned char *)rows.buf + start, *end = at + row_bytes;
        for (uint64_t word; end - at >= 8; at += 8) {
            memcpy(&word, at, sizeof word);
            add_word(sums, word, position++);
        }
        if (at == end) continue;
        uint64_t rest = 0;
        while (end > at) rest = rest << 8 | *--end;
        add_word(sums, rest, position++);
    }
    PyBuffer_Release(&rows);
    return tuple_of(sums, 2);
}
