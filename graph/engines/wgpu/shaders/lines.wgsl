// Reductions, prefix scans and sorts along the middle axis of x (outer, n, inner). A line is one
// pair of an outer and an inner index.

// Partial j of `args.shape.y` folds the values j, j + partials and so on, by halves.
fn reduce(thread: i32) {
    let place = place_in_lines(thread);
    var values: array<Type_x, 16>;
    for (var k = 0; k < 16; k++) {
        let j = place.y + k * args.shape.y;
        values[k] = args.identity;
        if (j < args.n) { values[k] = load_x(dot(along(place, j), args.x_strides)); }
    }
    for (var k = 0; k < 8; k++) { values[k] = FOLD(values[k], values[k + 8]); }
    for (var k = 0; k < 4; k++) { values[k] = FOLD(values[k], values[k + 4]); }
    let total = FOLD(FOLD(values[0], values[2]), FOLD(values[1], values[3]));
    store_out(thread, DIVIDED);
}

fn cumulate_weight(line: vec4i, j: i32) -> Type_carries {
    return WIDEN(load_weights(dot(along(line, j - 1), args.weights_strides)));
}

// A thread takes a stretch of one line in order, from the carry that the grid before it left.
fn cumulate(thread: i32) {
    let line = vec4(thread / args.inner, 0, thread % args.inner, 0);
    var carry = load_carries(thread);
    for (var j = unknown(args.first, thread); j < args.stop; j++) {
        let value = WIDEN(load_x(dot(along(line, j), args.x_strides)));
        if (j == 0) { carry = value; } else { carry = STEP(WEIGHTED, value); }
        store_out(dot(along(line, j), args.out_strides), NARROW(carry));
    }
    store_carries(thread, carry);
}

fn sort_key_f32(x: f32) -> I64 {
    let order = pk_sort_order_of(args.descending, args.nan_first);
    return vec2(pk_float_key(bitcast<u32>(x), order), 0u);
}

fn sort_key_f64(x: F64) -> I64 {
    return pk_float_key_f64(x, pk_sort_order_of_f64(args.descending, args.nan_first));
}

fn sort_key_i64(x: I64) -> I64 {
    return pk_integer_key_f64(x, pk_sort_order_of_f64(args.descending, args.nan_first));
}

fn sort_key(line: vec4i, j: i32) -> I64 {
    return KEY(load_x(dot(along(line, j), args.x_strides)));
}

fn sorts_before(key: I64, j: i32, other_key: I64, other: i32) -> bool {
    return u64_less(key, other_key) || (all(key == other_key) && j < other);
}

// Only the first `args.kept` positions of each line are stored.
fn sort_store(line: vec4i, rank: i32, j: i32) {
    if (rank < args.kept) {
        store_out((line.x * args.kept + rank) * args.shape.z + line.z, i64_from_i32(j));
    }
}

// An element's rank is the count of those in its tile that go before it.
fn sort_tiles(thread: i32) {
    let place = place_in_lines(thread);
    let key = sort_key(place, place.y);
    let first = place.y / args.width * args.width;
    var rank = first;
    for (var j = first; j < first + min(args.width, args.shape.y - first); j++) {
        rank += i32(sorts_before(sort_key(place, j), j, key, place.y));
    }
    sort_store(place, rank, place.y);
}

fn sorted_position(line: vec4i, rank: i32) -> i32 {
    return i32(load_runs((line.x * args.shape.y + rank) * args.shape.z + line.z).x);
}

// Merges pairs of sorted runs. An element finds by bisection how many of the other run go first.
fn merge_runs(thread: i32) {
    let place = place_in_lines(thread);
    let j = sorted_position(place, place.y);
    let key = sort_key(place, j);
    let run = place.y / args.width;
    let other = (run ^ 1) * args.width;
    var before = 0;
    var stop = min(args.width, args.shape.y - other);
    while (before < stop) {
        let middle = (before + stop) / 2;
        let rival = sorted_position(place, other + middle);
        if (sorts_before(sort_key(place, rival), rival, key, j)) {
            before = middle + 1;
        } else {
            stop = middle;
        }
    }
    sort_store(place, (run & ~1) * args.width + place.y % args.width + before, j);
}
