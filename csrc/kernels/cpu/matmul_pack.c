/* Packs operands into the order in which the micro-kernel reads them. */
#include "matmul.h"

static void copy_strided(matrix to, matrix m, int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < cols; j++) *submatrix(to, i, j).data = *submatrix(m, i, j).data;
}

/* A vector of at most PACK_MR lanes. */
enum { SHORT_LANES = LANES < PACK_MR ? LANES : PACK_MR };
typedef real short_vec
    __attribute__((vector_size(SHORT_LANES * sizeof(real)), aligned(sizeof(real))));

VEC_INLINE short_vec short_load(const real *at) {
    return *(const short_vec *)at;
}

VEC_INLINE void short_store(real *at, short_vec v) {
    *(short_vec *)at = v;
}

VEC_INLINE short_vec low_lanes(vec v) {
    return (union {
               vec whole;
               short_vec first;
           }){v}
        .first;
}

/* This many panels together are whole cache lines wide. Packing them in one loop reads each line
 * once, where a power-of-two stride would evict it between one panel and the next. */
enum { PANELS_AT_ONCE = 8 };

static void pack_a_panels(real *to, const real *at, int64_t step, int64_t depth) {
    const int64_t size = packed_a_panel_size(depth);
    for (; depth > 0; depth--, at += step, to += PACK_MR) {
        real *panel = to;
        UNROLLED for (int row = 0; row < PANELS_AT_ONCE * MR;
                      row += MR, panel = opaque(panel + size)) {
            UNROLLED for (int i = 0; i < MR; i += SHORT_LANES) {
                const int left = PANELS_AT_ONCE * MR - row - i;
                short_store(panel + i, left >= SHORT_LANES
                                           ? short_load(at + row + i)
                                           : low_lanes(vec_load_part(at + row + i, left)));
            }
        }
    }
}

void PK_SYMBOL(pack_a)(real *to, matrix a, int64_t rows, int64_t depth) {
    const int64_t size = packed_a_panel_size(depth), step = a.col_stride;
    /* A block's last panels may have fewer than MR rows. Only the last two here can be those. */
    for (; rows >= PANELS_AT_ONCE * MR && a_panel_rows(rows - (PANELS_AT_ONCE - 2) * MR) == MR &&
           a_panel_rows(rows - (PANELS_AT_ONCE - 1) * MR) == MR;
         rows -= PANELS_AT_ONCE * MR, a.data += PANELS_AT_ONCE * MR, to += PANELS_AT_ONCE * size)
        pack_a_panels(to, a.data, step, depth);
    enum { K_AT_ONCE = 16 }; /* values of k that are packed in one go across the panels */
    for (int64_t first = 0; first < depth; first += K_AT_ONCE) {
        const int64_t count = imin(K_AT_ONCE, depth - first);
        real *panel = to + first * PACK_MR;
        for (int64_t row = 0; row < rows; row += a_panel_rows(rows - row), panel += size) {
            const real *at = a.data + row + first * step;
            const int left = (int)imin(PACK_MR, rows - row);
            UNROLLED for (int i = 0; i < MR; i += SHORT_LANES) {
                if (i + SHORT_LANES <= left)
                    for (int64_t k = 0; k < count; k++)
                        short_store(panel + k * PACK_MR + i, short_load(at + k * step + i));
                else if (i < left)
                    for (int64_t k = 0; k < count; k++)
                        short_store(panel + k * PACK_MR + i,
                                    low_lanes(vec_load_part(at + k * step + i, left - i)));
            }
        }
    }
}

VEC_INLINE void pack_b_panel(real *to, const real *at, int64_t step, int64_t count, int width) {
    for (; count > 0; count--, at += step, to += NR) {
        UNROLLED for (int j = 0; j < NR; j += LANES) {
            if (j < width) vec_store(to + j, vec_load_n(at + j, (int)imin(width - j, LANES)));
        }
    }
}

static void pack_b_by_rows(real *to, matrix b, int64_t depth, int64_t cols) {
    enum {
        K_AT_ONCE = VEC_BYTES == 64 ? 16 : 4
    }; /* values of k that are packed in one go across the panels */
    for (int64_t first = 0; first < depth; first += K_AT_ONCE) {
        const int64_t count = imin(K_AT_ONCE, depth - first);
        for (int64_t col = 0; col < cols; col += NR) {
            const real *at = b.data + first * b.row_stride + col;
            real *panel = to + col * depth + first * NR;
            const int width = (int)imin(NR, cols - col);
            if (width == NR)
                pack_b_panel(panel, at, b.row_stride, count, NR);
            else
                pack_b_panel(panel, at, b.row_stride, count, width);
        }
    }
}

/* Packs up to LANES columns of a panel, which are the first `width` rows of w. */
static void pack_b_transposed(real *to, matrix w, int64_t depth, int width) {
    vec columns[LANES];
    int64_t k = 0;
    for (; width == LANES && k + QUAD <= depth; k += QUAD) {
        vec_load_columns(columns, w.data + k, w.row_stride);
        UNROLLED for (int q = 0; q < QUAD; q++) vec_store(to + (k + q) * NR, columns[q]);
    }
    for (; k < depth; k += LANES) {
        int steps = (int)imin(LANES, depth - k);
        load_edge_columns(columns, submatrix(w, 0, k), width, steps);
        UNROLLED for (int q = 0; q < LANES; q++) {
            if (q < steps) vec_store(to + (k + q) * NR, columns[q]);
        }
    }
}

void PK_SYMBOL(pack_b)(real *to, matrix b, int64_t depth, int64_t cols) {
    if (b.col_stride == 1)
        pack_b_by_rows(to, b, depth, cols);
    else
        for (int64_t col = 0; col < cols; col += LANES) {
            real *slice = to + col / NR * NR * depth + col % NR;
            const int width = (int)imin(LANES, cols - col);
            if (b.row_stride == 1)
                pack_b_transposed(slice, transposed(submatrix(b, 0, col)), depth, width);
            else
                copy_strided((matrix){slice, NR, 1}, submatrix(b, 0, col), depth, width);
        }
}
