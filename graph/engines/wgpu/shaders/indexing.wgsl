// The kernels that make or follow indices. An index is checked in all its 64 bits, and after that
// its low word is enough.

fn index_at(element: i32) -> I64 {
    return load_indices(dot(place_in_lines(element), args.indices_strides));
}

// Each bad element offers the complement of its number to an atomic maximum in the high word of the
// status's fault. So the first bad element wins, and zero means that there is none.
fn find_bad_index(thread: i32) {
    let index = index_at(thread);
    let below = i64_less(index, i64_from_i32(args.low));
    let good = !below && i64_less(index, i64_from_i32(args.limit));
    if (!good && !(args.ignores != 0 && all(index == args.ignored))) {
        raise_high_word_status(0, ~u32(thread));
    }
}

fn report_bad_index(thread: i32) {
    let found = load_status(0).y;
    if (found != 0u) {
        store_status(0, i64_from_i32(args.fault));
        store_status(1, index_at(i32(~found)));
        store_status(2, i64_from_i32(args.limit));
    }
}

// The position that an index names, where a negative one counts from the end.
fn from_start(index: I64) -> i32 {
    return i32(index.x) + select(0, args.limit, i64_is_negative(index));
}

fn arange(thread: i32) {
    store_out(thread, i64_add(args.start, i64_multiply(i64_from_i32(thread), args.step)));
}

fn gather(thread: i32) {
    let place = place_in_lines(thread);
    let j = from_start(load_indices(dot(place, args.indices_strides)));
    store_out(thread, load_x(dot(along(place, j), args.x_strides)));
}

fn sort_key_of_index(index: I64) -> I64 {
    return i64_from_i32(from_start(index));
}

// Where the element of this rank comes from along the line, and where it goes.
fn scatter_route(line: vec4i, rank: i32) -> vec2i {
    let j = i32(load_order(dot(along(line, args.first + rank), args.order_strides)).x);
    return vec2(j, from_start(load_indices(dot(along(line, j), args.indices_strides))));
}

// Only the thread at the start of a run of equal indices has work.
fn scatter(thread: i32) {
    let place = place_in_lines(thread);
    let to = scatter_route(place, place.y).y;
    if (place.y > 0 && scatter_route(place, place.y - 1).y == to) { return; }
    let at = dot(along(place, to), args.out_strides);
    var total = load_out(at);
    for (var rank = place.y; rank < args.shape.y; rank++) {
        let route = scatter_route(place, rank);
        if (route.y != to) { break; }
        let value = load_x(dot(along(place, route.x), args.x_strides));
        total = COMBINED;
    }
    store_out(at, total);
}
