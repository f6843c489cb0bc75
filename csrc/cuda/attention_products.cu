/* Attention's matrix products: two in forward, and five in backward. See attention.cuh. */
#include "attention.cuh"
#include "gemm.cuh"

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
    for (int back = threadIdx.x / tile; back < queries && !found; back += THREADS / tile)
        found = Query(h, last_query - back).sees(first_key + threadIdx.x % tile);
    return block_reduce<Max<int>>(found);
}

template <int N> DEVICE void dots(const Attention &a, const Slice &slice, const DotsList &list) {
    constexpr int SIZE = Tile<N>::SIZE;
    Index number = blockIdx.x;
    const Index key_tile = pop_index(number, slice.key_tiles), key = key_tile * SIZE;
    const Index query_tile = pop_index(number, slice.query_tiles), top = query_tile * SIZE;
    const Index head = pop_index(number, slice.heads), query = slice.first_query + top;
    const Head h(a, slice.first_head + head);
    const int queries = imin(slice.queries - top, SIZE);

    const bool seen = sees_any(h, query, queries, key, SIZE);
    if (number == 0 && threadIdx.x == 0) slice.seen_by(head, query_tile)[key_tile] = seen;
    if (!seen) return;

    const Sequence &x = list.of[number].x, &y = list.of[number].y;
    Tile<N> tile;
    block_gemm(tile, Strided{h.at(x, query), queries, x.time_stride, 1, (real)x.scale},
               Strided{h.at(y, key), a.keys - key, y.time_stride, 1}, x.dim);
    real *scores = list.of[number].scores + slice.row_offset(head, top) + key + tile.column(0);
    PK_UNROLL
    for (int i = 0; i < N; i++) {
        Scores<N> run;
        PK_UNROLL
        for (int j = 0; j < N; j++) run.at[j] = tile.at[i][j];
        if (tile.row(i) < queries) *(Scores<N> *)(scores + tile.row(i) * slice.row_stride()) = run;
    }
}

/* A block has one tile of one product. */
TILED_KERNEL attention_dots_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Slice slice,
                                   BY_VALUE DotsList list) {
    if (status->fault) return;
    slice.tile == 32 ? dots<2>(a, slice, list) : dots<4>(a, slice, list);
}

/* result = weights values, summed over the keys. Or result = weights^T values, summed over the
 * `members` heads of a group that are in the slice, and over their queries. */
struct Sums {
    Index blocks, over_queries, members;
    Index normalizes; /* whether a query's sums are multiplied by its 1 / sum in stats */
    real *weights;
    Sequence values, result;
    Sequence carried; /* the sums of earlier slices, or no data */
};

struct SumsList {
    Sums of[3];
};

/* The product of one head for a block of sums: its two operands, and the tiles along its inner
 * axis. `top` and `left` are the block's place in the slice's result. */
struct Factors {
    Strided weights, values;
    TileLine inner;

    DEVICE Factors(const Attention &a, const Slice &slice, const Sums &sums, Index head,
                   Index own_tile, Index left) {
        const Index top = own_tile * slice.tile, stride = slice.row_stride();
        real *scores = sums.weights + slice.row_offset(head, 0);
        if (sums.over_queries) {
            weights = {{scores + top, PK_REAL}, a.keys - top, 1, stride};
            inner = {slice.seen_by(head, 0) + own_tile, slice.key_tiles, slice.query_tiles,
                     slice.tile, slice.queries};
        } else {
            weights = {{scores + top * stride, PK_REAL}, slice.queries - top, stride, 1};
            inner = {slice.seen_by(head, own_tile), 1, slice.key_tiles, slice.tile, a.keys};
        }
        const Sequence &s = sums.values;
        const pk_floats first =
            Head(a, slice.first_head + head).at(s, sums.over_queries ? slice.first_query : 0);
        values = {pk_floats_from(first, left), s.dim - left, 1, s.time_stride, (real)s.scale};
    }

    /* Continues one sum term by term, with no term for a hidden pair. It stops at a NaN. */
    DEVICE real add_seen_pairs(real sum, int row, int column) const {
        for (Index tile = 0; tile < inner.tiles && sum == sum; tile++) {
            if (!inner.seen[tile * inner.step]) continue;
            for (Index k = tile * inner.tile; k < imin((tile + 1) * inner.tile, inner.length);
                 k++) {
                const real weight =
                    pk_get(weights.data, row * weights.line_stride + k * weights.inner_stride);
                const real value = pk_get(values.data, column + k * values.inner_stride);
                if (!is_hidden(weight)) sum = pk_fma(weight, value * values.scale, sum);
            }
        }
        return sum;
    }
};

/* A hidden pair's weight is a zero, which removes it from a plain product unless its value is
 * infinite or NaN. Then the sum is NaN, so each sum that comes out as NaN is made again. */
template <int N>
DEVICE void weighted_sums(const Attention &a, const Slice &slice, const Sums &sums, Index number) {
    constexpr int SIZE = Tile<N>::SIZE;
    const Sequence &result = sums.result, &carried = sums.carried;
    const Index left = pop_index(number, ceil_div(result.dim, SIZE)) * SIZE;
    const Index tiles = sums.over_queries ? slice.key_tiles : slice.query_tiles;
    /* Under the causal order, this starts the longest sums first. */
    const Index turn = pop_index(number, tiles);
    const Index own_tile = sums.over_queries ? turn : tiles - 1 - turn;
    const Index head = number * sums.members, top = own_tile * SIZE;
    const Index time = sums.over_queries ? top : slice.first_query + top;
    const int rows = imin((sums.over_queries ? a.keys : slice.queries) - top, SIZE);
    const int columns = imin(result.dim - left, SIZE);
    const Head h(a, slice.first_head + head);

    /* The sums that are carried belong to a single group. */
    auto start = [&](int row, int column) {
        const real *from = (const real *)carried.data.data;
        return from ? from[(time + row) * carried.time_stride + left + column] : 0;
    };
    Tile<N> tile;
    if (carried.data.data)
        tile.each([&](int row, int column, int i, int j) {
            if (row < rows && column < columns) tile.at[i][j] = start(row, column);
        });
    for (Index member = 0; member < sums.members; member++) {
        const Factors f(a, slice, sums, head + member, own_tile, left);
        f.inner.each_run(
            [&](Index begin, Index end) { block_gemm(tile, f.weights, f.values, end, begin); });
    }

    /* Adding 0 turns -0 into +0, as on the CPU. */
    const pk_floats out = pk_floats_from(h.at(result, time), left);
    auto factor = [&](int row) {
        return sums.normalizes && row < rows ? h.stats(time + row)[1] : (real)result.scale;
    };
    real factors[N];
    PK_UNROLL
    for (int i = 0; i < N; i++) factors[i] = factor(tile.row(i));
    unsigned nans = 0;
    tile.each([&](int row, int column, int i, int j) {
        const real sum = tile.at[i][j];
        if (row >= rows || column >= columns) return;
        if (sum == sum)
            pk_set(out, row * result.time_stride + column, sum * factors[i] + 0);
        else
            nans |= 1u << (i * N + j);
    });
    for (; nans; nans &= nans - 1) {
        const int own = __ffs(nans) - 1, row = tile.row(own / N), column = tile.column(own % N);
        real sum = start(row, column);
        for (Index member = 0; member < sums.members; member++)
            sum = Factors(a, slice, sums, head + member, own_tile, left)
                      .add_seen_pairs(sum, row, column);
        pk_set(out, row * result.time_stride + column, sum * factor(row) + 0);
    }
}

/* A block has one tile of one result. dq, dk and dv share a grid, which fills a GPU sooner. */
TILED_KERNEL attention_sums_kernel(const Status *status, BY_VALUE Attention a, BY_VALUE Slice slice,
                                   BY_VALUE SumsList list) {
    if (status->fault) return;
    Index number = blockIdx.x;
    int which = 0;
    while (number >= list.of[which].blocks) number -= list.of[which++].blocks;
    const Sums &sums = list.of[which];
    slice.tile == 32 ? weighted_sums<2>(a, slice, sums, number)
                     : weighted_sums<4>(a, slice, sums, number);
}
