// Batched matrix products. See tile.wgsl.

fn matmul(group: i32, lane: i32) {
    let tile = tile_of(group, lane);
    var sums = tile_start(tile);
    let a_first = offset(tile.place, args.a_strides);
    let b_first = offset(tile.place, args.b_strides);
    let range = vec2(0, unknown(args.inner, group));
    tile_multiply(&sums, tile, a_first, b_first, range, vec2(0), false);
    tile_finish(tile, sums);
}
