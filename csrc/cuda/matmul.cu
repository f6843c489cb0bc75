/* Batched matrix products, in three sizes of tile, with an elementwise epilogue. */
#include "interpreter.cuh"
#include "gemm.cuh"

/* Where the block's tile lies: in which matrix of the batch, and where in it. */
struct TileOrigin {
    Index batch, left, top;

    DEVICE TileOrigin(const Mapping &mapping, int size) : batch(blockIdx.x) {
        left = pop_index(batch, ceil_div(mapping.shape[0], size)) * size;
        top = pop_index(batch, ceil_div(mapping.shape[1], size)) * size;
    }
};

template <int N>
DEVICE void product(const Mapping &mapping, const Operand &a, const Operand &b, Index inner,
                    bool accumulates) {
    const Index n = mapping.shape[0], m = mapping.shape[1];
    const TileOrigin at(mapping, Tile<N>::SIZE);
    const Row first(mapping, at.batch * m);
    const Strided rows = {pk_floats_from({a.data, a.dtype}, first.start(a) + at.top * a.strides[1]),
                          m - at.top, a.strides[1], a.strides[0]};
    const Strided columns = {
        pk_floats_from({b.data, b.dtype}, first.start(b) + at.left * b.strides[0]), n - at.left,
        b.strides[0], b.strides[1]};
    const Operand &to = mapping.ins[0];
    const pk_floats out =
        pk_floats_from({to.data, to.dtype}, first.start(to) + at.top * to.strides[1] + at.left);

    Tile<N> tile;
    if (accumulates)
        tile.each([&](int row, int column, int i, int j) {
            if (row < rows.lines && column < columns.lines)
                tile.at[i][j] = pk_get(out, row * to.strides[1] + column);
        });
    block_gemm(tile, rows, columns, inner);
    tile.each([&](int row, int column, int i, int j) {
        if (row < rows.lines && column < columns.lines)
            pk_set(out, row * to.strides[1] + column, tile.at[i][j]);
    });
}

DEVICE void epilogue(const Mapping &mapping, int size) {
    const TileOrigin at(mapping, size);
    const Index m = mapping.shape[1], quarter = size / MAP_PACK, stop = imin(at.top + size, m);
    const Index column = at.left + threadIdx.x % quarter;
    if (column >= mapping.shape[0]) return;
    for (Index row = at.top + threadIdx.x / quarter; row < stop; row += THREADS / quarter)
        run_program<real>(mapping, at.batch * m + row, column, quarter);
}

/* The axes of `mapping` are (n, m, batch axes...), those of a (k, m, ...) and of b (n, k, ...). The
 * product goes to the program's first input, where the epilogue finds it still in cache. */
TILED_KERNEL matmul_kernel(const Status *status, BY_VALUE Mapping mapping, BY_VALUE Operand a,
                           BY_VALUE Operand b, Index inner, Index size, Index accumulates) {
    if (status->fault) return;
    if (size == 32)
        product<2>(mapping, a, b, inner, accumulates);
    else if (size == 64 || PK_REAL_BITS == 64)
        product<4>(mapping, a, b, inner, accumulates);
    else
        product<8>(mapping, a, b, inner, accumulates);
    if (mapping.program.n_outputs == 0) return;
    __syncthreads();
    epilogue(mapping, size);
}
