// Elementwise programs.

// The coordinates of an element of `args.shape`, which has at most RANK axes.
fn place_of(element: i32) -> Axes {
    var rest = element;
    var place = array<i32, 8>();
    for (var axis = 0; axis < RANK - 1; axis++) {
        let extents = select(args.shape.high, args.shape.low, axis < 4);
        place[axis] = pop_index(&rest, extents[axis % 4]);
    }
    place[RANK - 1] = rest;
    return Axes(vec4(place[0], place[1], place[2], place[3]),
                vec4(place[4], place[5], place[6], place[7]));
}

fn offset(place: Axes, strides: Axes) -> i32 {
    return dot(place.low, strides.low) + dot(place.high, strides.high);
}

// `product` is the first input of a matmul's epilogue.
fn run_program(place: Axes, product: f32) {
    PROGRAM
}

fn map(thread: i32) {
    run_program(place_of(thread), 0.0);
}
