// Attention's matrix products: two in forward, and five in backward. See launches/attention.py.

// The chains run over the members of a group of heads, which is the third axis, and then over k.
fn attention_product(group: i32, lane: i32) {
    let corner = tile_corner(group).xy;
    let bottom = min(corner.y + MICRO * args.tile.y, args.shape.low.y) - 1;
    if (corner.x - bottom > args.diagonal) {
        return;  // the causal order hides all these scores
    }
    if (lane == 0) {
        atomicStore(&b_is_not_finite, 0u);  // a barrier comes before anything sets it
    }
    let band = args.band.xy;
    let range = vec2(max(corner.y + band.x, 0), min(bottom + band.y, args.inner));
    let tile = tile_of(group, lane);
    let masked = unknown(args.masked, group) != 0;
    var sums = tile_start(tile);
    for (var member = 0; member < unknown(args.members, group); member++) {
        let a_first = offset(tile.place, args.a_strides) + member * args.a_strides.low.z;
        let b_first = offset(tile.place, args.b_strides) + member * args.b_strides.low.z;
        tile_multiply(&sums, tile, a_first, b_first, range, band, masked);
    }
    tile_finish(tile, sums);
}

fn attention_store(place: Axes, sum: f32) {
    let inverse = load_inverse(offset(place, args.inverse_strides));
    let factor = select(args.factor, inverse, args.normalizes != 0);
    // Adding 0 turns -0 into +0, since a hidden pair may or may not have done so.
    store_out(offset(place, args.out_strides), f32_add(f32_multiply(sum, factor), 0.0));
}
