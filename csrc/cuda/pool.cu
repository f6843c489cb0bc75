/* Pooling. A thread has one output or, in the gradient, one input, which gathers from its windows.
 */
#include "common.cuh"

enum { MAXIMUM, BY_DIVISOR, BY_INSIDE, BY_PADDED, ADAPTIVE };

struct Axis {
    Index inputs, outputs, size, stride, before, dilation;
};

struct Pooling {
    Axis down, across;
    Index planes, kind, divisor;
};

/* A window's inputs along one axis, `dilation` apart, and the number that its mean counts. */
struct Window {
    Index start, stop, dilation, count;

    DEVICE Window(const Axis &axis, Index kind, Index i) : dilation(axis.dilation) {
        if (kind == ADAPTIVE) {
            start = i * axis.inputs / axis.outputs;
            stop = ceil_div((i + 1) * axis.inputs, axis.outputs);
            dilation = 1;
            count = stop - start;
            return;
        }
        Index from = i * axis.stride - axis.before, to = from + (axis.size - 1) * dilation + 1;
        start = from < 0 ? from + ceil_div(-from, dilation) * dilation : from;
        stop = lesser(to, axis.inputs);
        count = kind == BY_PADDED ? lesser(to, axis.inputs + axis.before) - from : stop - start;
    }
};

/* The outputs along one axis whose windows reach over an input. */
struct Readers {
    Index start, stop;

    DEVICE Readers(const Axis &axis, Index kind, Index input) {
        if (kind == ADAPTIVE) {
            start = input * axis.outputs / axis.inputs;
            stop = ceil_div((input + 1) * axis.outputs, axis.inputs);
            return;
        }
        Index reach = input + axis.before - (axis.size - 1) * axis.dilation;
        start = reach > 0 ? ceil_div(reach, axis.stride) : 0;
        stop = lesser((input + axis.before) / axis.stride + 1, axis.outputs);
    }
};

template <class Visit>
DEVICE void each_input(const Pooling &p, const Window &down, const Window &across, Visit visit) {
    for (Index row = down.start; row < down.stop; row += down.dilation)
        for (Index column = across.start; column < across.stop; column += across.dilation)
            visit(row * p.across.inputs + column);
}

/* The place in the plane of the last NaN, or else the first maximum; -1 in an empty window. */
DEVICE Index winner(const Pooling &p, const real *x, const Window &down, const Window &across) {
    Index best = -1;
    each_input(p, down, across, [&](Index at) {
        if (best < 0 || x[at] > x[best] || x[at] != x[at]) best = at;
    });
    return best;
}

DEVICE real divisor(const Pooling &p, const Window &down, const Window &across) {
    return p.kind == BY_DIVISOR ? p.divisor : down.count * across.count;
}

KERNEL pool2d_kernel(const Status *status, BY_VALUE Pooling p, real *y, const real *x) {
    if (status->fault) return;
    Index plane = grid_thread();
    const Window across(p.across, p.kind, peel(plane, p.across.outputs));
    const Window down(p.down, p.kind, peel(plane, p.down.outputs));
    if (plane >= p.planes) return;
    x += plane * p.down.inputs * p.across.inputs;
    if (p.kind == MAXIMUM) {
        Index best = winner(p, x, down, across);
        y[grid_thread()] = best < 0 ? -PK_INF : x[best];
    } else {
        double sum = 0; /* a window may be a whole plane */
        each_input(p, down, across, [&](Index at) { sum += x[at]; });
        y[grid_thread()] = (real)sum / divisor(p, down, across);
    }
}

KERNEL pool2d_grad_kernel(const Status *status, BY_VALUE Pooling p, real *dx, const real *g,
                          const real *x) {
    if (status->fault) return;
    Index plane = grid_thread();
    const Index column = peel(plane, p.across.inputs), row = peel(plane, p.down.inputs);
    if (plane >= p.planes) return;
    g += plane * p.down.outputs * p.across.outputs;
    if (x) x += plane * p.down.inputs * p.across.inputs;
    const Readers rows(p.down, p.kind, row), columns(p.across, p.kind, column);
    real sum = 0;
    for (Index i = rows.start; i < rows.stop; i++) {
        for (Index j = columns.start; j < columns.stop; j++) {
            const Window down(p.down, p.kind, i), across(p.across, p.kind, j);
            real slope = g[i * p.across.outputs + j];
            if (p.kind != MAXIMUM)
                sum += slope / divisor(p, down, across);
            else if (winner(p, x, down, across) == row * p.across.inputs + column)
                sum += slope;
        }
    }
    dx[grid_thread()] = sum;
}
