/* Pooling. A thread computes one output. In the gradient it computes one input, by going over the
 * windows that contain it. */
#include "common.cuh"

struct Axis {
    Index inputs, outputs, size, stride, padding, dilation;
};

struct Pooling {
    Axis h, w;
    Index planes, kind, divisor;
};

/* A window's inputs along one axis, `dilation` apart, and the number that its mean counts. */
struct Window {
    Index start, stop, dilation, count;

    DEVICE Window(const Axis &axis, Index kind, Index i) : dilation(axis.dilation) {
        if (kind == PK_POOL_ADAPTIVE) {
            start = i * axis.inputs / axis.outputs;
            stop = ceil_div((i + 1) * axis.inputs, axis.outputs);
            dilation = 1;
            count = stop - start;
            return;
        }
        Index from = i * axis.stride - axis.padding, to = from + (axis.size - 1) * dilation + 1;
        start = from < 0 ? from + ceil_div(-from, dilation) * dilation : from;
        stop = imin(to, axis.inputs);
        count = kind == PK_POOL_PADDED ? imin(to, axis.inputs + axis.padding) - from : stop - start;
    }
};

/* The outputs along one axis whose windows reach over an input. */
struct Readers {
    Index start, stop;

    DEVICE Readers(const Axis &axis, Index kind, Index input) {
        if (kind == PK_POOL_ADAPTIVE) {
            start = input * axis.outputs / axis.inputs;
            stop = ceil_div((input + 1) * axis.outputs, axis.inputs);
            return;
        }
        Index reach = input + axis.padding - (axis.size - 1) * axis.dilation;
        start = reach > 0 ? ceil_div(reach, axis.stride) : 0;
        stop = imin((input + axis.padding) / axis.stride + 1, axis.outputs);
    }
};

template <class Visit>
DEVICE void each_input(const Pooling &p, const Window &h, const Window &w, Visit visit) {
    for (Index row = h.start; row < h.stop; row += h.dilation)
        for (Index column = w.start; column < w.stop; column += w.dilation)
            visit(row * p.w.inputs + column);
}

/* The place in the plane of the last NaN, or else the first maximum; -1 in an empty window. */
DEVICE Index argmax(const Pooling &p, const real *x, const Window &h, const Window &w) {
    Index best = -1;
    each_input(p, h, w, [&](Index at) {
        if (best < 0 || x[at] > x[best] || x[at] != x[at]) best = at;
    });
    return best;
}

DEVICE real divisor(const Pooling &p, const Window &h, const Window &w) {
    return p.kind == PK_POOL_DIVISOR ? p.divisor : h.count * w.count;
}

KERNEL pool2d_kernel(const Status *status, BY_VALUE Pooling p, real *y, const real *x) {
    if (status->fault) return;
    Index plane = grid_thread();
    const Window w(p.w, p.kind, pop_index(plane, p.w.outputs));
    const Window h(p.h, p.kind, pop_index(plane, p.h.outputs));
    if (plane >= p.planes) return;
    x += plane * p.h.inputs * p.w.inputs;
    if (p.kind == PK_POOL_MAX) {
        Index best = argmax(p, x, h, w);
        y[grid_thread()] = best < 0 ? -PK_INF : x[best];
    } else {
        real sum = 0;
        each_input(p, h, w, [&](Index at) { sum += x[at]; });
        y[grid_thread()] = sum / divisor(p, h, w);
    }
}

KERNEL pool2d_grad_kernel(const Status *status, BY_VALUE Pooling p, real *dx, const real *g,
                          const real *x) {
    if (status->fault) return;
    Index plane = grid_thread();
    const Index column = pop_index(plane, p.w.inputs), row = pop_index(plane, p.h.inputs);
    if (plane >= p.planes) return;
    g += plane * p.h.outputs * p.w.outputs;
    if (x) x += plane * p.h.inputs * p.w.inputs;
    const Readers rows(p.h, p.kind, row), columns(p.w, p.kind, column);
    real sum = 0;
    for (Index i = rows.start; i < rows.stop; i++) {
        for (Index j = columns.start; j < columns.stop; j++) {
            const Window h(p.h, p.kind, i), w(p.w, p.kind, j);
            real grad = g[i * p.w.outputs + j];
            if (p.kind != PK_POOL_MAX)
                sum += grad / divisor(p, h, w);
            else if (argmax(p, x, h, w) == row * p.w.inputs + column)
                sum += grad;
        }
    }
    dx[grid_thread()] = sum;
}
