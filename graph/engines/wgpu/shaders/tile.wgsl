// A tile of the batched product a @ b, for matmul and attention. Its result has `args.shape`.
//
// Each element is one chain of multiply-adds in the order of k, so no tile's shape changes a bit.
// A thread has MICRO x MICRO chains in registers, where MICRO is 1 or 4. `args.tile` lays the
// threads out at run time, so that all shapes share a pipeline. See launches/tiles.py.
//
// If MASKED and `masked` are true, an element of a that is -0 is hidden: it adds no term,
// even where b is infinite or NaN.

const hidden_bits = 0x80000000u;

// A panel has the next few k of a tile's rows of a, or of its columns of b. Its axes are the
// quads of k and the lines, with an odd pitch against bank conflicts.
var<workgroup> a_panel: array<vec4f, THREADS * 3 / 2>;
var<workgroup> b_panel: array<vec4f, THREADS * 3 / 2>;
var<workgroup> b_is_not_finite: atomic<u32>;

alias Sums = array<vec4f, 4>;

// In each vec2i, x is along the columns and y along the rows.
struct Tile {
    corner: vec2i,
    size: vec2i,
    place: Axes,   // of its matrix in the batch
    ends: vec2i,   // of the matrix, or zero if it lies past the end of the batch
    matrix: i32,   // which of the workgroup's `args.packed` matrices it belongs to
    lane: i32,     // this thread's number among the tile's threads
    own: vec2i,    // this thread's first element in the tile. The others follow at `args.tile.xy`.
    has_sums: bool,
}

// `pop_index` for an extent that is a power of two.
fn pop_power(flat: ptr<function, i32>, extent: i32) -> i32 {
    let coordinate = *flat & (extent - 1);
    *flat >>= u32(firstLeadingBit(extent));
    return coordinate;
}

// A workgroup's first column, row and matrix.
fn tile_corner(group: i32) -> vec3i {
    var rest = group;
    let across = pop_index(&rest, args.tiles.x);
    let down = pop_index(&rest, args.tiles.y);
    return vec3(vec2(across, down) * MICRO * args.tile.xy, rest * args.packed);
}

fn tile_of(group: i32, lane: i32) -> Tile {
    var tile: Tile;
    let shape = args.shape.low.xy;
    let corner = tile_corner(group);
    tile.size = MICRO * args.tile.xy;
    tile.corner = corner.xy;
    var rest = lane;
    tile.lane = pop_power(&rest, args.tile_threads);
    tile.matrix = rest;
    let matrix = corner.z + tile.matrix;
    tile.place = place_of(min(matrix, args.matrices - 1) * shape.x * shape.y);
    tile.ends = select(vec2(0), shape, matrix < args.matrices);
    var row = tile.lane;
    let column = pop_power(&row, args.tile.x);
    tile.own = vec2(column, row);
    tile.has_sums = row < args.tile.y && all(tile.corner + tile.own < tile.ends);
    return tile;
}

// The quad that a thread copies from a factor to its panel, at each step along k.
struct Quad {
    line: i32,
    k: vec4i,
    slot: i32,
    exists: bool,
}

// Neighbouring threads read neighbouring memory. `axis` is 0 for b's columns, and 1 for a's rows.
fn quad_of(tile: Tile, axis: i32, k_stride: i32) -> Quad {
    let quads = args.quads;
    let lines = tile.size[axis];
    var outer = tile.lane;
    let inner = pop_power(&outer, select(lines, quads, k_stride == 1));
    let at = select(vec2(inner, outer), vec2(outer, inner), k_stride == 1);  // (line, quad)
    let line = tile.corner[axis] + at.x;
    let slot = (tile.matrix * quads + at.y) * (lines | 1) + at.x;
    let exists = at.x < lines && at.y < quads && line < tile.ends[axis];
    return Quad(line, 4 * at.y + vec4(0, 1, 2, 3), slot, exists);
}

fn chain(sum: f32, a: vec4f, given_b: vec4f, hides: bool) -> f32 {
    let b = select(given_b, vec4f(), vec4(hides) & (bitcast<vec4u>(a) == vec4(hidden_bits)));
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn chains(sums: vec4f, a: vec4f, b: array<vec4f, 4>, hides: bool) -> vec4f {
    return vec4(chain(sums.x, a, b[0], hides), chain(sums.y, a, b[1], hides),
                chain(sums.z, a, b[2], hides), chain(sums.w, a, b[3], hides));
}

fn add_panels(sums: ptr<function, Sums>, tile: Tile, quads: i32, hides: bool) {
    let pitch = tile.size | vec2(1);
    let step = args.tile.xy;
    var at = tile.matrix * args.quads * pitch + tile.own;
    for (var quad = 0; quad < quads; quad++) {
        if (MICRO == 1) {
            (*sums)[0].x = chain((*sums)[0].x, a_panel[at.y], b_panel[at.x], hides);
        } else {
            let b = array(b_panel[at.x], b_panel[at.x + step.x], b_panel[at.x + 2 * step.x],
                          b_panel[at.x + 3 * step.x]);
            (*sums)[0] = chains((*sums)[0], a_panel[at.y], b, hides);
            (*sums)[1] = chains((*sums)[1], a_panel[at.y + step.y], b, hides);
            (*sums)[2] = chains((*sums)[2], a_panel[at.y + 2 * step.y], b, hides);
            (*sums)[3] = chains((*sums)[3], a_panel[at.y + 3 * step.y], b, hides);
        }
        at += pitch;
    }
}

// Continues the chains over k in `range`, which is the same for the whole workgroup. Row i of a
// has only the k for which k - i lies in `band`. Both include their x and exclude their y.
//
// What is left out is -0 in a and +0 in b, and adding their product changes no sum, not even -0.
// Each quad waits in registers while the one before it is multiplied, which hides its latency.
fn tile_multiply(sums: ptr<function, Sums>, tile: Tile, a_first: i32, b_first: i32, range: vec2i,
                 band: vec2i, masked: bool) {
    let a_step = args.a_strides.low.xy;  // along k, and along the lines
    let b_step = args.b_strides.low.yx;
    let a_quad = quad_of(tile, 1, a_step.x);
    let b_quad = quad_of(tile, 0, b_step.x);
    let a_line = a_first + a_quad.line * a_step.y;
    let b_line = b_first + b_quad.line * b_step.y;
    let depth = 4 * args.quads;
    var a = vec4f();
    var b = vec4f();
    var quads = 0;  // in the panels
    for (var first = range.x; ; first += depth) {
        if (a_quad.exists && first < range.y) {
            let k = first + a_quad.k;
            let at = a_line + min(k, vec4(range.y - 1)) * a_step.x;
            var inside = k < vec4(range.y);
            if (MASKED) {
                inside &= (k - a_quad.line >= band.xxxx) & (k - a_quad.line < band.yyyy);
            }
            a = vec4(load_a(at.x), load_a(at.y), load_a(at.z), load_a(at.w));
            a = select(vec4(f32_from_bits(hidden_bits)), a, inside);
        }
        if (b_quad.exists && first < range.y) {
            let k = first + b_quad.k;
            let at = b_line + min(k, vec4(range.y - 1)) * b_step.x;
            b = vec4(load_b(at.x), load_b(at.y), load_b(at.z), load_b(at.w));
            b = select(vec4f(), b, k < vec4(range.y));
        }
        // The tests would halve the speed of a micro-tile, so they wait until they can matter.
        if (!MASKED || MICRO == 1) {
            add_panels(sums, tile, quads, masked);
        } else if (masked && atomicLoad(&b_is_not_finite) != 0u) {
            add_panels(sums, tile, quads, true);
        } else {
            add_panels(sums, tile, quads, false);
        }
        if (first >= range.y) {
            break;
        }
        workgroupBarrier();
        if (a_quad.exists) {
            a_panel[a_quad.slot] = a;
        }
        if (b_quad.exists) {
            b_panel[b_quad.slot] = b;
            if (MASKED && MICRO > 1 && any((~bitcast<vec4u>(b) & vec4(0x7f800000u)) == vec4(0u))) {
                atomicStore(&b_is_not_finite, 1u);
            }
        }
        quads = select(0, min(args.quads, ceil_div(range.y - first, 4)), tile.has_sums);
        workgroupBarrier();
    }
}

// The sums from which the chains begin. In this and the next function they move up as they are
// used, so that no index into them is a variable, which would take them out of registers.
fn tile_start(tile: Tile) -> Sums {
    var sums: Sums;
    if (has_start && tile.has_sums) {
        let first = offset(tile.place, args.start_strides);
        for (var n = 0; n < MICRO; n++) {
            let at = tile.corner + tile.own;
            let row = min(at.y + n * args.tile.y, tile.ends.y - 1);
            let columns = min(at.x + vec4(0, 1, 2, 3) * args.tile.x, vec4(tile.ends.x - 1));
            let i = first + row * args.start_strides.low.y + columns * args.start_strides.low.x;
            let line = vec4(load_start(i.x), load_start(i.y), load_start(i.z), load_start(i.w));
            sums = array(sums[1], sums[2], sums[3], line);
            if (MICRO == 1) {
                sums[0] = line;
            }
        }
    }
    return sums;
}

// Gives each sum to `run_program`. Neighbouring threads have neighbouring columns.
fn tile_finish(tile: Tile, finished: Sums) {
    if (!tile.has_sums) {
        return;
    }
    var place = tile.place;
    var sums = finished;
    let first = tile.corner + tile.own;
    if (MICRO == 1) {
        place.low = vec4(first, place.low.zw);
        run_program(place, sums[0].x);
        return;
    }
    let ends = min(tile.corner + tile.size, tile.ends);
    for (var i = first.y; i < ends.y; i += args.tile.y) {
        var line = sums[0];
        sums = array(sums[1], sums[2], sums[3], line);
        for (var j = first.x; j < ends.x; j += args.tile.x) {
            place.low = vec4(j, i, place.low.zw);
            run_program(place, line.x);
            line = line.yzwx;
        }
    }
}
