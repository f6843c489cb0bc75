/* Fletcher sums for weights files. A load checks a file before it copies anything, so this runs at
 * the speed of memory, which zlib's CRC-32 misses by a factor of seven. */
#include "binding.h"
#include "pool.h"

#include <string.h>

enum { BLOCK_BYTES = 1 << 16, LANES = 8, ROW_BYTES = 4 * LANES };

typedef uint64_t pair __attribute__((vector_size(16)));

typedef struct {
    const char *bytes;
    size_t size;
    char *sums;
} job;

/* By lane: the sum of the 32-bit words so far, and the sum of those sums. Lane 4 * half + 2 * i
 * lies in [half][0][i], and the next one in [half][1][i]. */
typedef struct {
    pair first[2][2], second[2][2];
} lanes;

static inline void add_row(lanes *sums, const char *row) {
    for (int half = 0; half < 2; half++) {
        pair words;
        memcpy(&words, row + half * sizeof words, sizeof words);
        sums->second[half][0] += sums->first[half][0] += words & UINT32_MAX;
        sums->second[half][1] += sums->first[half][1] += words >> 32;
    }
}

static void sum_block(void *context, int64_t block, int Py_UNUSED(worker)) {
    const job *all = context;
    const char *start = all->bytes + block * BLOCK_BYTES;
    size_t left = all->size - (size_t)block * BLOCK_BYTES;
    size_t size = left < BLOCK_BYTES ? left : BLOCK_BYTES, rows = size / ROW_BYTES;
    lanes sums = {0};
    for (size_t row = 0; row < rows; row++) add_row(&sums, start + row * ROW_BYTES);
    char last[ROW_BYTES] = {0};
    memcpy(last, start + rows * ROW_BYTES, size % ROW_BYTES);
    add_row(&sums, last);

    uint64_t result[2] = {0, 0};
    for (int lane = 0; lane < LANES; lane++) {
        uint64_t first = sums.first[lane / 4][lane % 2][lane / 2 % 2];
        uint64_t second = sums.second[lane / 4][lane % 2][lane / 2 % 2];
        result[0] += first;
        result[1] += LANES * ((rows + 1) * first - second) + (uint64_t)lane * first;
    }
    memcpy(all->sums + block * (int64_t)sizeof result, result, sizeof result);
}

PyObject *block_sums(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer data;
    int threads;
    if (!PyArg_ParseTuple(args, "y*i", &data, &threads)) return NULL;
    Py_ssize_t blocks = (data.len + BLOCK_BYTES - 1) / BLOCK_BYTES;
    PyObject *sums = PyBytes_FromStringAndSize(NULL, blocks * 2 * (Py_ssize_t)sizeof(uint64_t));
    if (sums && blocks) {
        job all = {data.buf, (size_t)data.len, PyBytes_AS_STRING(sums)};
        PyThreadState *state = PyEval_SaveThread();
        pk_parallel(pk_threads_for(threads, (double)data.len / 8), blocks, sum_block, &all);
        PyEval_RestoreThread(state);
    }
    PyBuffer_Release(&data);
    return sums;
}
