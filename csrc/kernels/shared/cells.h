/* One time of an LSTM or a GRU for one row of the batch, apart from its matrix product, for the C
 * and the CUDA kernels. The state has n units, and a unit's gates lie n apart. It is an LSTM if it
 * has a c.
 *
 * The includer defines EACH_UNIT(j, begin, end), a loop over its own share of that range. No unit
 * reads what another writes, so a GPU gives each a thread. */
#ifndef PK_CELLS_H
#define PK_CELLS_H

#include "formula_parts.h"

/* Each activation has a short loop of its own, so that many of its iterations overlap. */
PK_INLINE void pk_lstm(long long n, real *gates, real *h, real *c, const real *sums) {
    EACH_UNIT(j, 0, 2 * n) gates[j] = pk_sigmoid(sums[j]);
    EACH_UNIT(j, 2 * n, 3 * n) gates[j] = pk_tanh(sums[j]);
    EACH_UNIT(j, 3 * n, 4 * n) gates[j] = pk_sigmoid(sums[j]);
    const real *input = gates, *forget = gates + n, *candidate = gates + 2 * n;
    EACH_UNIT(j, 0, n) c[j] = forget[j] * c[j] + input[j] * candidate[j];
    EACH_UNIT(j, 0, n) h[j] = gates[3 * n + j] * pk_tanh(c[j]);
}

PK_INLINE void pk_gru(long long n, real *gates, real *h, const real *products, const real *inputs,
                      const real *previous) {
    EACH_UNIT(j, 0, 2 * n) gates[j] = pk_sigmoid(inputs[j] + products[j]);
    real *candidate = gates + 2 * n;
    EACH_UNIT(j, 0, n) candidate[j] = pk_tanh(inputs[2 * n + j] + gates[j] * products[2 * n + j]);
    EACH_UNIT(j, 0, n) h[j] = candidate[j] + gates[n + j] * (previous[j] - candidate[j]);
}

/* `products` is previous @ weight.T, plus an LSTM's inputs or a GRU's bias. `gates` may be the same
 * memory as it or as `inputs`, and `extra` may be null. */
PK_INLINE void pk_cell(long long n, int is_padding, real *gates, real *extra, real *h, real *c,
                       const real *products, const real *inputs, const real *previous) {
    const real *saved = c ? c : products + 2 * n;
    if (extra) {
        EACH_UNIT(j, 0, n) extra[j] = saved[j];
    }
    if (is_padding) {
        const long long width = (c ? 4 : 3) * n;
        EACH_UNIT(j, 0, n) h[j] = previous[j];
        EACH_UNIT(j, 0, width) gates[j] = 0;
    } else if (c) {
        pk_lstm(n, gates, h, c, products);
    } else {
        pk_gru(n, gates, h, products, inputs, previous);
    }
}

/* `dinputs` may be `gates`, so a unit reads all of its gates before it writes any. */
PK_INLINE void pk_lstm_grad(long long n, real *dinputs, real *direct, real *dc, const real *dh,
                            const real *gates, const real *previous_c) {
    real *squashed = direct;
    EACH_UNIT(j, 0, n) {
        squashed[j] = pk_tanh(gates[n + j] * previous_c[j] + gates[j] * gates[2 * n + j]);
    }
    EACH_UNIT(j, 0, n) {
        const real input = gates[j], forget = gates[n + j], candidate = gates[2 * n + j];
        const real output = gates[3 * n + j], s = squashed[j];
        const real total = dc[j] + dh[j] * output * pk_fma(-s, s, 1);
        dinputs[j] = total * candidate * (input * (1 - input));
        dinputs[n + j] = total * previous_c[j] * (forget * (1 - forget));
        dinputs[2 * n + j] = total * input * pk_fma(-candidate, candidate, 1);
        dinputs[3 * n + j] = dh[j] * s * (output * (1 - output));
        dc[j] = total * forget;
        direct[j] = 0;
    }
}

PK_INLINE void pk_gru_grad(long long n, real *dinputs, real *dproducts, real *direct,
                           const real *dh, const real *gates, const real *product,
                           const real *previous_h) {
    EACH_UNIT(j, 0, n) {
        const real reset = gates[j], update = gates[n + j], candidate = gates[2 * n + j];
        const real dcandidate = dh[j] * (1 - update) * pk_fma(-candidate, candidate, 1);
        const real dupdate = dh[j] * (previous_h[j] - candidate) * (update * (1 - update));
        dinputs[j] = dproducts[j] = dcandidate * product[j] * (reset * (1 - reset));
        dinputs[n + j] = dproducts[n + j] = dupdate;
        dinputs[2 * n + j] = dcandidate;
        dproducts[2 * n + j] = dcandidate * reset;
        direct[j] = dh[j] * update;
    }
}

/* dh and dc hold the gradient of the state between times, and g is that of this time's output.
 * `direct` gets the part of the previous h's gradient that does not pass through the weight. */
PK_INLINE void pk_cell_grad(long long n, int is_padding, real *dinputs, real *dproducts,
                            real *direct, real *dh, real *dc, const real *g, const real *gates,
                            const real *extra, const real *previous) {
    EACH_UNIT(j, 0, n) dh[j] += g[j];
    if (is_padding) {
        const long long width = (dc ? 4 : 3) * n;
        EACH_UNIT(j, 0, n) direct[j] = dh[j];
        EACH_UNIT(j, 0, width) dinputs[j] = 0;
        if (dproducts) {
            EACH_UNIT(j, 0, width) dproducts[j] = 0;
        }
    } else if (dc) {
        pk_lstm_grad(n, dinputs, direct, dc, dh, gates, extra);
    } else {
        pk_gru_grad(n, dinputs, dproducts, direct, dh, gates, extra, previous);
    }
}

#endif
