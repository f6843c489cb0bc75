/* Packs operands into the order in which the micro-kernel reads them. */
#include "matmul.h"

/* A vector of at most PACK_MR lanes. */
enum { SHORT_LANES = LANES < PACK_MR ? LANES : PACK_MR };
typedef real short_vec
    __attribute__((vector_size(SHORT_LANES * sizeof(real)), aligned(sizeof(real))));

PK_INLINE void short_store(real *at, short_vec v) {
    *(short_vec *)at = v;
}

PK_INLINE short_vec low_lanes(vec v) {
    return (union {
               vec whole;
               short_vec first;
           }){v}
        .first;
}

/* The first `count` of SHORT_LANES elements, from number i on. */
PK_INLINE short_vec short_load(pk_floats from, int64_t i, int count) {
    if (!pk_is_narrow(from) && count >= SHORT_LANES) return *(short_vec *)((real *)from.data + i);
    return low_lanes(vec_get(from, i, count < SHORT_LANES ? count : SHORT_LANES));
}

/* This many panels together are whole cache lines wide. Packing them in one loop reads each line
 * once, where a power-of-two stride would evict it between one panel and the next. */
enum { PANELS_AT_ONCE = 8 };

PK_INLINE void pack_a_panels(real *to, pk_floats at, int64_t step, int64_t depth) {
    const int64_t size = packed_a_panel_size(depth);
    for (; depth > 0; depth--, at = pk_floats_from(at, step), to += PACK_MR) {
        real *panel = to;
        UNROLLED for (int row = 0; row < PANELS_AT_ONCE * MR;
                      row += MR, panel = opaque(panel + size)) {
            UNROLLED for (int i = 0; i < MR; i += SHORT_LANES) {
                short_store(panel + i, short_load(at, row + i, PANELS_AT_ONCE * MR - row - i));
            }
        }
    }
}

PK_INLINE void pack_a(real *to, pk_floats a, int64_t step, int64_t rows, int64_t depth) {
    const int64_t size = packed_a_panel_size(depth);
    /* A block's last panels may have fewer than MR rows. Only the last two here can be those. */
    while (rows >= PANELS_AT_ONCE * MR && a_panel_rows(rows - (PANELS_AT_ONCE - 2) * MR) == MR &&
           a_panel_rows(rows - (PANELS_AT_ONCE - 1) * MR) == MR) {
        pack_a_panels(to, a, step, depth);
        rows -= PANELS_AT_ONCE * MR, to += PANELS_AT_ONCE * size;
        a = pk_floats_from(a, PANELS_AT_ONCE * MR);
    }
    enum { K_AT_ONCE = 16 }; /* values of k that are packed in one go across the panels */
    for (int64_t first = 0; first < depth; first += K_AT_ONCE) {
        const int64_t count = imin(K_AT_ONCE, depth - first);
        real *panel = to + first * PACK_MR;
        for (int64_t row = 0; row < rows; row += a_panel_rows(rows - row), panel += size) {
            const pk_floats at = pk_floats_from(a, row + first * step);
            const int left = (int)imin(PACK_MR, rows - row);
            UNROLLED for (int i = 0; i < MR; i += SHORT_LANES) {
                if (i + SHORT_LANES <= left)
                    for (int64_t k = 0; k < count; k++)
                        short_store(panel + k * PACK_MR + i,
                                    short_load(at, k * step + i, SHORT_LANES));
                else if (i < left)
                    for (int64_t k = 0; k < count; k++)
                        short_store(panel + k * PACK_MR + i,
                                    short_load(at, k * step + i, left - i));
            }
        }
    }
}

void gemm_pack_a(real *to, pk_operand a, int64_t rows, int64_t depth) {
    if (is_narrow(a))
        pack_a(to, elements_from(a, true, 0, 0), a.col_stride, rows, depth);
    else
        pack_a(to, elements_from(a, false, 0, 0), a.col_stride, rows, depth);
}

PK_INLINE void pack_b_panel(real *to, pk_floats at, int64_t step, int64_t count, int width) {
    for (; count > 0; count--, at = pk_floats_from(at, step), to += NR) {
        UNROLLED for (int j = 0; j < NR; j += LANES) {
            if (j < width) vec_store(to + j, vec_get(at, j, (int)imin(width - j, LANES)));
        }
    }
}

PK_INLINE void pack_b_by_rows(real *to, pk_operand b, bool narrow, int64_t depth, int64_t cols) {
    /* This many values of k are packed in one go across the panels. */
    enum { K_AT_ONCE = VEC_BYTES == 64 ? 16 : 4 };
    for (int64_t first = 0; first < depth; first += K_AT_ONCE) {
        const int64_t count = imin(K_AT_ONCE, depth - first);
        for (int64_t col = 0; col < cols; col += NR) {
            const pk_floats at = elements_from(b, narrow, first, col);
            real *panel = to + col * depth + first * NR;
            const int width = (int)imin(NR, cols - col);
            if (width == NR)
                pack_b_panel(panel, at, b.row_stride, count, NR);
            else
                pack_b_panel(panel, at, b.row_stride, count, width);
        }
    }
}

/* Packs up to LANES columns of a panel, which are `width` rows of w, `stride` apart. */
PK_INLINE void pack_b_transposed(real *to, pk_floats w, int64_t stride, int64_t depth, int width) {
    /* Where a vector is a cache line, whole vectors take the fewest loads. */
    const bool by_vectors = VEC_BYTES == 64 && !pk_is_narrow(w);
    const int at_once = by_vectors ? LANES : columns_at_once(pk_is_narrow(w));
    const bool whole = width == LANES && can_load_columns(w, stride);
    vec columns[LANES > 2 * QUAD ? LANES : 2 * QUAD];
    int64_t k = 0;
    for (; whole && k + at_once <= depth; k += at_once) {
        if (by_vectors)
            load_edge_columns(columns, pk_floats_from(w, k), stride, LANES, LANES);
        else
            load_columns(columns, pk_floats_from(w, k), stride);
        UNROLLED for (int q = 0; q < at_once; q++) vec_store(to + (k + q) * NR, columns[q]);
    }
    for (; k < depth; k += LANES) {
        int steps = (int)imin(LANES, depth - k);
        load_edge_columns(columns, pk_floats_from(w, k), stride, width, steps);
        UNROLLED for (int q = 0; q < LANES; q++) {
            if (q < steps) vec_store(to + (k + q) * NR, columns[q]);
        }
    }
}

PK_INLINE void pack_b(real *to, pk_operand b, bool narrow, int64_t depth, int64_t cols) {
    if (b.col_stride == 1) {
        pack_b_by_rows(to, b, narrow, depth, cols);
        return;
    }
    for (int64_t col = 0; col < cols; col += LANES) {
        real *slice = to + col / NR * NR * depth + col % NR;
        const int width = (int)imin(LANES, cols - col);
        const pk_floats from = elements_from(b, narrow, 0, col);
        if (b.row_stride == 1)
            pack_b_transposed(slice, from, b.col_stride, depth, width);
        else
            for (int64_t k = 0; k < depth; k++)
                for (int j = 0; j < width; j++)
                    slice[k * NR + j] = pk_get(from, k * b.row_stride + j * b.col_stride);
    }
}

void gemm_pack_b(real *to, pk_operand b, int64_t depth, int64_t cols) {
    if (is_narrow(b))
        pack_b(to, b, true, depth, cols);
    else
        pack_b(to, b, false, depth, cols);
}
