// What the kernels share. All files here have one namespace, and a grid's shader gets only the
// definitions that its function needs. lowering.py says how a kernel reaches its arguments.

var<workgroup> fault_seen: u32;

// Sets `args` to those of the last grid of a bundle that starts at or before this workgroup.
fn find_grid(group: i32) {
    var low = 0;
    var high = bundle.count;
    while (high - low > 1) {
        let middle = (low + high) >> 1u;
        let started = bundle.grids[middle].first_group <= bundle.first_group + group;
        low = select(low, middle, started);
        high = select(middle, high, started);
    }
    args = bundle.grids[low];
    args.first_group = bundle.first_group - args.first_group;
}

// A number for each axis of a tensor, from the innermost.
struct Axes {
    low: vec4i,
    high: vec4i,
}

// Returns `argument`, but makes it seem to depend on `number`, a thread's or a group's, which is
// never negative. Where a branch or a loop depends on `args` alone, lavapipe compiles their values
// into the shader, and may do so at every dispatch.
fn unknown(argument: i32, number: i32) -> i32 {
    return argument + min(number, 0);
}

// Removes the innermost coordinate from a flat index, and returns it.
fn pop_index(flat: ptr<function, i32>, extent: i32) -> i32 {
    let outer = i32(u32(*flat) / u32(extent));
    let coordinate = *flat - outer * extent;
    *flat = outer;
    return coordinate;
}

fn ceil_div(a: i32, b: i32) -> i32 {
    return i32((u32(a) + u32(b) - 1u) / u32(b));
}

// The coordinates of an element of `args.shape`, which is (outer, n, inner).
fn place_in_lines(element: i32) -> vec4i {
    var outer = element;
    let inner = pop_index(&outer, args.shape.z);
    let j = pop_index(&outer, args.shape.y);
    return vec4(outer, j, inner, 0);
}

// Element j of the same line.
fn along(place: vec4i, j: i32) -> vec4i {
    return vec4(place.x, j, place.z, 0);
}
