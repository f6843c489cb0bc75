/* The map kernel. It sorts and merges the axes of tensors of any rank, which leaves a stack of
 * two-dimensional blocks, and divides those among the threads. */
#include <stdlib.h>

#include "map.h"
#include "steps.h"
#include "cpu/ranges.h"

enum { MAX_OPERANDS = PK_MAX_OUTPUTS + PK_MAX_INPUTS, SMALL_BLOCK = 512 };

typedef struct {
    int64_t length, strides[MAX_OPERANDS]; /* the outputs' strides, then the inputs' */
} axis;

typedef struct {
    const pk_map_args *args;
    int operands, rank;
    axis axes[PK_MAX_RANK]; /* from the inside out: columns, rows, then the rest */
    int64_t rows;           /* of all blocks together */
    int64_t piece, pieces;  /* the threads take a row as `pieces` parts of `piece` columns */
} layout;

/* The outputs, and then the inputs. */
static const pk_tensor *operand(const pk_map_args *args, int i) {
    const int outs = args->outs.count;
    return i < outs ? pk_at(args->outs, i) : pk_at(args->ins, i - outs);
}

/* `back` counts from the last axis, which is how shapes line up in broadcasting. */
static int64_t stride_of(const pk_tensor *t, int back) {
    int d = t->rank - 1 - back;
    return d < 0 || t->shape[d] == 1 ? 0 : t->strides[d];
}

static void swap_axes(layout *l, int a, int b) {
    axis kept = l->axes[a];
    l->axes[a] = l->axes[b];
    l->axes[b] = kept;
}

/* The axes longer than one, in the order of the first output's memory. */
static void collect_axes(layout *l) {
    const pk_tensor *out = pk_at(l->args->outs, 0);
    l->rank = 0;
    for (int back = 0; back < out->rank; back++) {
        int64_t length = out->shape[out->rank - 1 - back];
        if (length == 1) continue;
        int d = l->rank++;
        l->axes[d].length = length;
        for (int i = 0; i < l->operands; i++)
            l->axes[d].strides[i] = stride_of(operand(l->args, i), back);
        for (; d > 0 && llabs(l->axes[d].strides[0]) < llabs(l->axes[d - 1].strides[0]); d--)
            swap_axes(l, d, d - 1);
    }
}

static bool can_merge(const layout *l, const axis *inner, const axis *outer) {
    for (int i = 0; i < l->operands; i++)
        if (outer->strides[i] != inner->strides[i] * inner->length) return false;
    return true;
}

static void merge_axes(layout *l) {
    int kept = l->rank > 0;
    for (int d = 1; d < l->rank; d++) {
        if (can_merge(l, &l->axes[kept - 1], &l->axes[d]))
            l->axes[kept - 1].length *= l->axes[d].length;
        else
            l->axes[kept++] = l->axes[d];
    }
    for (l->rank = kept; l->rank < 2; l->rank++) {
        l->axes[l->rank].length = 1;
        for (int i = 0; i < l->operands; i++) l->axes[l->rank].strides[i] = 0;
    }
}

/* If an operand is contiguous along an outer axis, that axis becomes the rows, so that a block can
 * transpose the operand in cache. Otherwise a block that is too small to repay setting it up takes
 * the next axis out for its rows, if that is longer. */
static void choose_rows(layout *l) {
    for (int d = 2; d < l->rank; d++)
        for (int i = 1; i < l->operands; i++)
            if (l->axes[d].strides[i] == 1 && llabs(l->axes[0].strides[i]) > 1) {
                swap_axes(l, 1, d);
                return;
            }
    const bool small = l->axes[0].length * l->axes[1].length < SMALL_BLOCK;
    if (l->rank > 2 && small && l->axes[2].length > l->axes[1].length) swap_axes(l, 1, 2);
}

/* Rows [row, end), counted through all blocks, and `cols` columns from `col`. */
static void run_rows(const layout *l, int64_t row, int64_t end, int64_t col, int64_t cols) {
    const axis *across = &l->axes[0], *down = &l->axes[1];
    while (row < end) {
        int64_t index[PK_MAX_RANK], rest = row;
        for (int d = 1; d < l->rank - 1; d++) {
            index[d] = rest % l->axes[d].length;
            rest /= l->axes[d].length;
        }
        index[l->rank - 1] = rest;
        pk_operand operands[MAX_OPERANDS];
        for (int i = 0; i < l->operands; i++) {
            const pk_tensor *t = operand(l->args, i);
            int64_t offset = col * across->strides[i];
            for (int d = 1; d < l->rank; d++) offset += index[d] * l->axes[d].strides[i];
            char *data = (char *)t->data + offset * (int64_t)pk_itemsize(t->dtype);
            operands[i] = (pk_operand){data, t->dtype, down->strides[i], across->strides[i]};
        }
        int64_t rows = imin(down->length - index[1], end - row);
        map_block(l->args->program, rows, cols, operands, operands + l->args->outs.count);
        row += rows;
    }
}

/* Runs pieces [begin, end): the rest of a row, whole rows, and the start of another. */
static void run_pieces(const void *context, int64_t begin, int64_t end, int worker) {
    (void)worker;
    const layout *l = context;
    const int64_t cols = l->axes[0].length;
    while (begin < end) {
        const int64_t row = begin / l->pieces, first = begin % l->pieces;
        const int64_t count = imin(end - begin, l->pieces - first), col = first * l->piece;
        const int64_t rows = first ? 1 : (end - begin) / count;
        run_rows(l, row, row + rows, col, imin(count * l->piece, cols - col));
        begin += rows * count;
    }
}

/* 1 for an operand of `size` contiguous elements, 0 for a single element, and otherwise -1. */
static int64_t flat_stride(const pk_tensor *t, int64_t size) {
    int64_t dense = 1;
    for (int d = t->rank - 1; d >= 0; dense *= t->shape[d--])
        if (t->strides[d] != dense && t->shape[d] != 1) return -1;
    return dense == size ? 1 : dense == 1 ? 0 : -1;
}

/* Runs the call as one row if every operand allows, and returns whether it did. Most calls can, and
 * for a small one, working out the general layout would take half of its time. */
static bool try_flat(const pk_map_args *args, int64_t size) {
    pk_operand row[MAX_OPERANDS];
    for (int i = 0; i < args->outs.count + args->ins.count; i++) {
        const pk_tensor *t = operand(args, i);
        row[i] = (pk_operand){t->data, t->dtype, 0, flat_stride(t, size)};
        if (row[i].col_stride < 0) return false;
    }
    map_block(args->program, 1, size, row, row + args->outs.count);
    return true;
}

static pk_status map(const pk_map_args *args) {
    int64_t size = pk_size(pk_at(args->outs, 0));
    if (size == 0) return PK_OK;
    const int operands = args->outs.count + args->ins.count;
    const double cycles = args->threads == 1 ? 0 : pk_cycles_per_element(args->program, operands);
    const int threads = pk_threads_for(args->threads, size * cycles);
    if (threads == 1 && try_flat(args, size)) return PK_OK;
    layout l; /* no initialiser: clearing its axes would cost more than a small call */
    l.args = args;
    l.operands = operands;
    collect_axes(&l);
    merge_axes(&l);
    choose_rows(&l);
    l.rows = 1;
    for (int d = 1; d < l.rank; d++) l.rows *= l.axes[d].length;
    /* Rows are cut only where they are too few to divide evenly. */
    l.piece = threads == 1 || l.rows >= 8 * threads ? l.axes[0].length : PK_CHUNK;
    l.pieces = ceil_div(l.axes[0].length, l.piece);
    const int64_t count = l.rows * l.pieces;
    for_ranges(threads, count, 1, size * cycles / count, run_pieces, &l);
    return PK_OK;
}

PK_KERNEL(map, map)

/* The interpreter needs only the size of a register, and has int64 steps in this build. */
#if PK_ONCE_PER_ISA
_Static_assert(sizeof(int64_t) == sizeof(real), "int64 programs run in registers of `real`");
PK_INT64_KERNEL(map, map)
#endif
