/* A convolution and both of its gradients are one kind of product. In each group,
 *
 *     out(row, column) = the sum over terms of dense(row, term) * source(column + term)
 *
 *                 out      row          dense   source  columns       terms
 *     conv2d      y        out channel  weight  x       pixels of y   taps
 *     conv2d_dx   dx       in channel   weight  g       pixels of dx  taps
 *     conv2d_dw   dweight  out channel  g       x       taps          pixels of g
 *
 * A column and a term each have a position in the source, and their sum is the element to read,
 * which is zero outside the plane. A thread keeps the positions of its columns in registers, and
 * those of the terms are in a table in shared memory. So no loop over terms divides. */
#ifndef PK_CONV_CUH
#define PK_CONV_CUH

#include "common.cuh"
#include "conv_order.h"

typedef unsigned Offset32;
typedef unsigned long long Offset64;

/* A column or a term. Offset has 32 bits, unless the host finds that too few. It is unsigned,
 * so a position before the plane compares as one past it, and a sum comes out right by wrapping. */
template <class Offset> struct alignas(16) Point {
    Offset dense;               /* a column's offset in `out`, or a term's in `dense` */
    Offset source, row, column; /* its offset in the source, and its position in a plane */

    /* A term past the end of a sum. No column brings it back inside the plane. */
    static constexpr Offset FAR = ~(Offset)0 / 2;
    static DEVICE Point none() { return {0, 0, FAR, 0}; }
    DEVICE bool is_none() const { return row == FAR; }
};

/* Evenly spaced points along one axis: their dense offsets, and their positions in the source. */
struct Range {
    Index count, dense_first, dense_step, first, step;
};

/* The images of pixels, or the channels of taps. */
struct Planes {
    Index count, dense_step, source_step;
};

/* The points of (planes, down, across), which number under 2**31. */
struct Lattice {
    Planes planes;
    Range down, across;
    Index width; /* of the source */

    DEVICE unsigned size() const {
        return (unsigned)planes.count * (unsigned)down.count * (unsigned)across.count;
    }

    template <class Offset> DEVICE Point<Offset> at(unsigned flat) const {
        const unsigned line = flat / (unsigned)across.count;
        const Index plane = line / (unsigned)down.count;
        const Index i = line % (unsigned)down.count, j = flat % (unsigned)across.count;
        const Index row = down.first + i * down.step, column = across.first + j * across.step;
        const Index dense = plane * planes.dense_step + down.dense_first + i * down.dense_step +
                            across.dense_first + j * across.dense_step;
        const Index source = plane * planes.source_step + row * width + column;
        return {(Offset)dense, (Offset)source, (Offset)row, (Offset)column};
    }
};

/* `out` or `dense`. */
struct Rows {
    real *data;
    Index group_step, row_step;

    DEVICE Index offset(unsigned group, unsigned row) const {
        return group * group_step + row * row_step;
    }
};

struct Source {
    const real *data;
    Index group_step, height, width;
};

struct Product {
    Index groups, rows;
    Rows out, dense;
    Source source;
    Index large; /* whether offsets need 64 bits */
};

/* Where one column lies in the whole source. */
template <class Offset> struct Window {
    Offset offset, row, column;

    Window() = default;
    DEVICE Window(const Source &source, unsigned group, const Point<Offset> &at)
        : offset(group * source.group_step + at.source), row(at.row), column(at.column) {}

    DEVICE real read(const Source &source, const Point<Offset> &term) const {
        const bool inside = (row + term.row < (Offset)source.height) &
                            (column + term.column < (Offset)source.width);
        return inside ? source.data[offset + term.source] : 0;
    }
};

static_assert(PK_CONV_BLOCK <= THREADS, "a thread fills one entry of the table");

template <class Offset> DEVICE Point<Offset> *shared_terms() {
    __shared__ Point<Offset> table[PK_CONV_BLOCK];
    return table;
}

/* Cuts `count` terms from `first` on into the blocks of conv_order.h, and calls visit(table, n) for
 * each. The table has the block's n terms, and then Point::none(). */
template <class Offset, class Visit>
DEVICE void each_block(const Lattice &terms, unsigned first, unsigned count, Visit visit) {
    Point<Offset> *table = shared_terms<Offset>();
    const unsigned length = pk_conv_block(count);
    for (unsigned done = 0; done < count; done += length) {
        const int n = imin(length, count - done), k = threadIdx.x;
        __syncthreads();
        if (k < PK_CONV_BLOCK)
            table[k] = k < n ? terms.at<Offset>(first + done + k) : Point<Offset>::none();
        __syncthreads();
        visit(table, n);
    }
}

#endif
