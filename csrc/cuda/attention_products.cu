/* Attention's matrix products: two in forward, and five in backward. See attention.cuh. */
#include "attention.cuh"
#include "gemm.cuh"

/* A thread has a quad of results in each of four rows, so the small tile takes 64 threads. */
template <int SIZE> using Square = MicroTile<SIZE, SIZE, QUAD, QUAD, 16>;

union SharedPanels {
    Square<32>::Panels small[2];
    Square<64>::Panels large[2];
};

/* Operands that are `real` and wide get a main loop of their own, with no test of either. */
DEVICE bool is_lean(const Sequence &s) {
    return s.wide && !pk_is_narrow(s.data);
}

DEVICE FactorForm lean_form(bool along_inner) {
    return {PK_REAL, along_inner, true};
}

DEVICE FactorForm form_of(const Sequence &s, bool along_inner) {
    return {(int)s.data.dtype, along_inner, s.wide != 0};
}

/* scores = x y^T, for x over the queries and y over the keys. */
struct Dots {
    real *scores;
    Sequence x, y;
};

struct DotsList {
    Dots of[2];
};

/* Whether any of these queries sees any of a tile's keys. */
DEVICE bool sees_any(const Head &h, Index first_query, int queries, Index first_key, int tile) {
    const Attention &a = h.a;
    const Index last_query = first_query + queries - 1;
    if (first_key >= h.keys_before(last_query)) return false;
    if (!a.has_mask_or_bias()) return true;
    /* If the queries share their mask, the last sees all that the others do. */
    if (!a.mask.strides[2] && !a.bias.strides[2]) queries = 1;
    int found = 0;
    for (int back = threadIdx.x / tile; back < queries && !found; back += blockDim.x / tile)
        found = Query(h, last_query - back).sees(first_key + threadIdx.x % tile);
    return block_reduce<Max<int>>(found);
}

template <int SIZE>
DEVICE void dots(const Attention &a, const Slice &slice, const DotsList &list,
                 typename Square<SIZE>::Panels (&panels)[2]) {
    unsigned number = blockIdx.x;
    const Index key_tile = pop_block(number, slice.key_tiles), key = key_tile * SIZE;
    const Index query_tile = pop_block(number, slice.query_tiles), top = query_tile * SIZE;
    const Index head = pop_block(number, slice.heads), query = slice.first_query + top;
    const Head h(a, slice.first_head + head);
    const int queries = imin(slice.queries - top, SIZE), keys = imin(a.keys - key, SIZE);

    const bool seen = sees_any(h, query, queries, key, SIZE);
    if (number == 0 && threadIdx.x == 0) slice.seen_by(head, query_tile)[key_tile] = seen;
    if (!seen) return;

    const Sequence &x = list.of[number].x, &y = list.of[number].y;
    void *first_x = h.at(x, query).data, *first_y = h.at(y, key).data;
    Square<SIZE> tile;
    const bool has_results = tile.top < queries && tile.left < keys;
    auto multiply = [&](FactorForm x_form, FactorForm y_form) {
        typename Square<SIZE>::Rows rows(x_form, first_x, 0, queries, x.time_stride, 1, x.scale);
        typename Square<SIZE>::Columns columns(y_form, first_y, 0, keys, y.time_stride, 1);
        tile.multiply(panels, rows, columns, x.dim, has_results);
    };
    if (is_lean(x) && is_lean(y))
        multiply(lean_form(true), lean_form(true));
    else
        multiply(form_of(x, true), form_of(y, true));

    real *scores =
        list.of[number].scores + slice.row_offset(head, top + tile.top) + key + tile.left;
    PK_UNROLL
    for (int i = 0; i < QUAD; i++) {
        const real *own = tile.sums[i];
        if (has_results && tile.top + i < queries)
            store_vector(scores + i * slice.row_stride(), Quad{own[0], own[1], own[2], own[3]});
    }
}

/* A block has one tile of one product. */
TILED_KERNEL attention_dots_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Slice slice,
                                   BY_VALUE DotsList list) {
    if (status->fault) return;
    __shared__ SharedPanels panels;
    if (slice.tile == 32)
        dots<32>(a, slice, list, panels.small);
    else
        dots<64>(a, slice, list, panels.large);
}

/* result = weights values, summed over the keys. Or result = weights^T values, summed over the
 * `members` heads of a group that are in the slice, and over their queries. */
struct Sums {
    Index blocks, over_queries, members;
    Index normalizes; /* whether a query's sums are multiplied by its 1 / sum in stats */
    real *weights;
    Sequence values, result;
    Sequence carried; /* one group's sums over earlier slices, or no data */
};

struct SumsList {
    Sums of[3];
};

/* What one head adds to a block's tile of sums: the operands from the tile's first row and column
 * on, and the tiles of weights along the inner axis. */
struct Terms {
    const Sums &sums;
    real *weights;
    Index row_stride, inner_stride;
    TileLine inner;
    pk_floats values;

    DEVICE Terms(const Attention &a, const Slice &slice, const Sums &sums, Index head,
                 Index own_tile, Index left)
        : sums(sums) {
        if (sums.over_queries) {
            row_stride = 1, inner_stride = slice.row_stride();
            inner = {slice.seen_by(head, 0) + own_tile, slice.key_tiles, slice.query_tiles,
                     slice.tile, slice.queries};
        } else {
            row_stride = slice.row_stride(), inner_stride = 1;
            inner = {slice.seen_by(head, own_tile), 1, slice.key_tiles, slice.tile, a.keys};
        }
        weights = sums.weights + slice.row_offset(head, 0) + own_tile * slice.tile * row_stride;
        const Head h(a, slice.first_head + head);
        values = pk_floats_from(h.at(sums.values, sums.over_queries ? slice.first_query : 0), left);
    }

    /* A plain product, over the tiles that are seen. */
    template <class Tile>
    DEVICE void add_to(Tile &tile, typename Tile::Panels (&panels)[2], int rows,
                       int columns) const {
        const Sequence &s = sums.values;
        inner.each_run([&](Index begin, Index end) {
            auto multiply = [&](FactorForm weights_form, FactorForm values_form) {
                typename Tile::Rows x(weights_form, weights, begin * inner_stride, rows, row_stride,
                                      inner_stride);
                typename Tile::Columns y(values_form, values.data, begin * s.time_stride, columns,
                                         1, s.time_stride, s.scale);
                tile.multiply(panels, x, y, end - begin, tile.top < rows && tile.left < columns);
            };
            const bool along_inner = !sums.over_queries, wide = !along_inner || end % QUAD == 0;
            __syncthreads();
            if (!is_lean(s) || !wide)
                multiply({PK_REAL, along_inner, wide}, form_of(s, false));
            else if (along_inner)
                multiply(lean_form(true), lean_form(false));
            else
                multiply(lean_form(false), lean_form(false));
        });
    }

    /* Continues one sum term by term, with no term for a hidden pair. It stops at a NaN. */
    DEVICE real add_seen_pairs(real sum, int row, int column) const {
        const Sequence &s = sums.values;
        for (Index tile = 0; tile < inner.tiles && sum == sum; tile++) {
            if (!inner.seen[tile * inner.step]) continue;
            const Index end = imin((tile + 1) * inner.tile, inner.length);
            for (Index k = tile * inner.tile; k < end; k++) {
                const real weight = weights[row * row_stride + k * inner_stride];
                const real value = pk_get(values, k * s.time_stride + column) * (real)s.scale;
                if (!is_hidden(weight)) sum = pk_fma(weight, value, sum);
            }
        }
        return sum;
    }
};

/* A hidden pair's weight is a zero, which removes it from a plain product unless its value is
 * infinite or NaN. Then the sum is NaN, so each quad of sums with a NaN is made again. */
template <int SIZE>
DEVICE void weighted_sums(const Attention &a, const Slice &slice, const Sums &sums, unsigned number,
                          typename Square<SIZE>::Panels (&panels)[2]) {
    const Sequence &result = sums.result, &carried = sums.carried;
    const Index left = (Index)pop_block(number, ceil_div(result.dim, SIZE)) * SIZE;
    const Index tiles = sums.over_queries ? slice.key_tiles : slice.query_tiles;
    /* Under the causal order, this starts the longest sums first. */
    const Index turn = pop_block(number, tiles);
    const Index own_tile = sums.over_queries ? turn : tiles - 1 - turn;
    const Index head = number * sums.members, top = own_tile * SIZE;
    const Index time = sums.over_queries ? top : slice.first_query + top;
    const int rows = imin((sums.over_queries ? a.keys : slice.queries) - top, SIZE);
    const int columns = imin(result.dim - left, SIZE);

    Square<SIZE> tile;
    const int own_rows = rows - tile.top, own_columns = columns - tile.left;
    auto start = [&](int i, int j) {
        const Index at = (time + tile.top + i) * carried.time_stride + left + tile.left + j;
        return carried.data.data ? ((const real *)carried.data.data)[at] : 0;
    };
    if (carried.data.data) {
        PK_UNROLL
        for (int n = 0; n < QUAD * QUAD; n++)
            if (n / QUAD < own_rows && n % QUAD < own_columns)
                tile.sums[n / QUAD][n % QUAD] = start(n / QUAD, n % QUAD);
    }
    for (Index member = 0; member < sums.members; member++)
        Terms(a, slice, sums, head + member, own_tile, left).add_to(tile, panels, rows, columns);

    const Head h(a, slice.first_head + head);
    const pk_floats first = pk_floats_from(h.at(result, time + tile.top), left + tile.left);
    auto row_of_result = [&](int i) { return pk_floats_from(first, i * result.time_stride); };
    auto factor = [&](int i) {
        return sums.normalizes ? h.stats(time + tile.top + i)[1] : (real)result.scale;
    };
    unsigned rows_with_nan = 0;
    PK_UNROLL
    for (int i = 0; i < QUAD; i++) {
        if (i >= own_rows || own_columns <= 0) break;
        const real own_factor = factor(i);
        Quad quad;
        PK_UNROLL
        for (int j = 0; j < QUAD; j++) {
            const real sum = tile.sums[i][j];
            if (sum != sum && j < own_columns) rows_with_nan |= 1 << i;
            quad.at[j] = sum * own_factor + 0; /* adding 0 turns -0 into +0, as on the CPU */
        }
        if (rows_with_nan >> i) continue; /* its start may lie where the result does */
        if (is_lean(result)) {
            store_vector((real *)row_of_result(i).data, quad);
            continue;
        }
        PK_UNROLL
        for (int j = 0; j < QUAD; j++)
            if (j < own_columns) pk_set(row_of_result(i), j, quad.at[j]);
    }

    for (; rows_with_nan; rows_with_nan &= rows_with_nan - 1) {
        const int i = __ffs(rows_with_nan) - 1;
#pragma unroll 1
        for (int j = 0; j < imin(own_columns, QUAD); j++) {
            real sum = start(i, j);
            for (Index member = 0; member < sums.members; member++)
                sum = Terms(a, slice, sums, head + member, own_tile, left)
                          .add_seen_pairs(sum, tile.top + i, tile.left + j);
            pk_set(row_of_result(i), j, sum * factor(i) + 0);
        }
    }
}

/* A block has one tile of one result. dq, dk and dv share a grid, which fills a GPU sooner. */
TILED_KERNEL attention_sums_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Slice slice,
                                   BY_VALUE SumsList list) {
    if (status->fault) return;
    __shared__ SharedPanels panels;
    unsigned number = blockIdx.x;
    int which = 0;
    while (number >= list.of[which].blocks) number -= list.of[which++].blocks;
    if (slice.tile == 32)
        weighted_sums<32>(a, slice, list.of[which], number, panels.small);
    else
        weighted_sums<64>(a, slice, list.of[which], number, panels.large);
}
