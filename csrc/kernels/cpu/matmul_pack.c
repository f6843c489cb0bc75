/* Copies operands into the order in which the tiles read them. */
#include "matmul.h"

static void gather(matrix to, matrix m, int64_t rows, int64_t cols) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < cols; j++) *from(to, i, j).data = *from(m, i, j).data;
}

/* A vector, or as much of one as a packed strip is wide. */
enum { PIECE = LANES < PACKED_STRIP ? LANES : PACKED_STRIP };
typedef real piece __attribute__((vector_size(PIECE * sizeof(real)), aligned(sizeof(real))));

VEC_INLINE piece load_piece(const real *at) {
    return *(const piece *)at;
}

VEC_INLINE void store_piece(real *at, piece v) {
    *(piece *)at = v;
}

VEC_INLINE piece first_piece(vec v) {
    return (union {
               vec whole;
               piece first;
           }){v}
        .first;
}

/* Strips that together are whole cache lines wide. Going along a row of memory reads each line
 * once, where a power-of-two stride would evict it between one strip and the next. */
enum { GANG = 8 };

static void pack_gang(real *to, const real *at, int64_t step, int64_t depth) {
    const int64_t size = packed_strip_size(depth);
    for (; depth > 0; depth--, at += step, to += PACKED_STRIP) {
        real *strip = to;
        UNROLLED for (int row = 0; row < GANG * STRIP; row += STRIP, strip = opaque(strip + size)) {
            UNROLLED for (int i = 0; i < STRIP; i += PIECE) {
                const int left = GANG * STRIP - row - i;
                store_piece(strip + i, left >= PIECE
                                           ? load_piece(at + row + i)
                                           : first_piece(vec_load_part(at + row + i, left)));
            }
        }
    }
}

void PK_SYMBOL(pack_a)(real *to, matrix a, int64_t rows, int64_t depth) {
    const int64_t size = packed_strip_size(depth), step = a.col;
    /* A block's last strips may be lower than STRIP. Only a gang's last two can be among them. */
    for (; rows >= GANG * STRIP && strip_height(rows - (GANG - 2) * STRIP) == STRIP &&
           strip_height(rows - (GANG - 1) * STRIP) == STRIP;
         rows -= GANG * STRIP, a.data += GANG * STRIP, to += GANG * size)
        pack_gang(to, a.data, step, depth);
    enum { RUN = 16 }; /* rows of memory that are read across together */
    for (int64_t first = 0; first < depth; first += RUN) {
        const int64_t count = least(RUN, depth - first);
        real *strip = to + first * PACKED_STRIP;
        for (int64_t row = 0; row < rows; row += strip_height(rows - row), strip += size) {
            const real *at = a.data + row + first * step;
            const int left = (int)least(PACKED_STRIP, rows - row);
            UNROLLED for (int i = 0; i < STRIP; i += PIECE) {
                if (i + PIECE <= left)
                    for (int64_t k = 0; k < count; k++)
                        store_piece(strip + k * PACKED_STRIP + i, load_piece(at + k * step + i));
                else if (i < left)
                    for (int64_t k = 0; k < count; k++)
                        store_piece(strip + k * PACKED_STRIP + i,
                                    first_piece(vec_load_part(at + k * step + i, left - i)));
            }
        }
    }
}

VEC_INLINE void copy_panel(real *to, const real *at, int64_t step, int64_t count, int width) {
    for (; count > 0; count--, at += step, to += PANEL) {
        UNROLLED for (int j = 0; j < PANEL; j += LANES) {
            if (j < width) vec_store(to + j, row_load(at + j, (int)least(width - j, LANES)));
        }
    }
}

static void copy_panels(real *to, matrix b, int64_t depth, int64_t cols) {
    enum { RUN = VEC_BYTES == 64 ? 16 : 4 }; /* rows of memory that are read across together */
    for (int64_t first = 0; first < depth; first += RUN) {
        const int64_t count = least(RUN, depth - first);
        for (int64_t col = 0; col < cols; col += PANEL) {
            const real *at = b.data + first * b.row + col;
            real *panel = to + col * depth + first * PANEL;
            const int width = (int)least(PANEL, cols - col);
            if (width == PANEL)
                copy_panel(panel, at, b.row, count, PANEL);
            else
                copy_panel(panel, at, b.row, count, width);
        }
    }
}

/* One vector's width of a panel, from `width` rows of w. */
static void transpose_slice(real *to, matrix w, int64_t depth, int width) {
    vec columns[LANES];
    int64_t k = 0;
    for (; width == LANES && k + QUAD <= depth; k += QUAD) {
        vec_load_columns(columns, w.data + k, w.row);
        UNROLLED for (int q = 0; q < QUAD; q++) vec_store(to + (k + q) * PANEL, columns[q]);
    }
    for (; k < depth; k += LANES) {
        int steps = (int)least(LANES, depth - k);
        load_edge_columns(columns, from(w, 0, k), width, steps);
        UNROLLED for (int q = 0; q < LANES; q++) {
            if (q < steps) vec_store(to + (k + q) * PANEL, columns[q]);
        }
    }
}

void PK_SYMBOL(pack_b)(real *to, matrix b, int64_t depth, int64_t cols) {
    if (b.col == 1)
        copy_panels(to, b, depth, cols);
    else
        for (int64_t col = 0; col < cols; col += LANES) {
            real *slice = to + col / PANEL * PANEL * depth + col % PANEL;
            const int width = (int)least(LANES, cols - col);
            if (b.row == 1)
                transpose_slice(slice, transposed(from(b, 0, col)), depth, width);
            else
                gather((matrix){slice, PANEL, 1}, from(b, 0, col), depth, width);
        }
}
