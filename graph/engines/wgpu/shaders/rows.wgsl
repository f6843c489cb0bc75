// The kernels that reduce each row, and then rewrite its elements from the totals. A row is any
// `args.n` elements that are reduced together, so it may be a column or a channel. `args.width`
// threads share it, and its sums go by halves, whose order depends neither on that width nor on
// zeros before or after the terms.
//
// A kernel runs some of three stages. The first takes maxima and the others take sums, two at once.
// Between them it keeps four scalars for each row. It consists of these functions:
//
//   START(row) -> scalars                            before the first stage
//   LOAD(row, j) -> operands                         of one element, at most four
//   TERMS(stage, operands, scalars) -> terms
//   FINISH(stage, row, totals, scalars) -> scalars   ends a stage in one thread, which may store
//   STORE(row, j, operands, scalars)                 after the last stage

const max_stage = 0;
const first_sum_stage = 1;

var<workgroup> row_parts: array<vec2f, THREADS>;
var<workgroup> row_scalars: array<vec4f, THREADS>;

// A thread has the elements lane, lane + width and so on of its row.
struct Share {
    row: i32,
    lane: u32,
}

// Consecutive threads go across 2^`args.across` rows, and then along them.
fn share_of(thread: u32) -> Share {
    let across = u32(args.across);
    let along = thread >> across;
    let band = along >> countTrailingZeros(u32(args.width));
    let row = (band << across) + extractBits(thread, 0u, across);
    return Share(i32(row), along & u32(args.width - 1));
}

fn fold_identity(stage: i32) -> vec2f {
    return vec2(select(0.0, f32_negate(infinity()), stage == max_stage));
}

// The terms of a maximum are never NaN.
fn fold_pair(stage: i32, a: vec2f, b: vec2f) -> vec2f {
    return vec2(select(f32_add(a.x, b.x), max(a.x, b.x), stage == max_stage), f32_add(a.y, b.y));
}

// One digit of a binary counter: it holds the total if it is clear, and else carries.
fn fold_carries(stage: i32, digit: u32, held: ptr<function, vec2f>, total: ptr<function, vec2f>)
    -> bool {
    if (digit == 0u) { *held = *total; } else { *total = fold_pair(stage, *held, *total); }
    return digit != 0u;
}

// Past the end it reads the last element again, so that no load waits for a branch.
fn load_clamped(row: i32, j: u32) -> vec4f {
    return LOAD(row, i32(min(j, u32(args.n - 1))));
}

fn terms_at(stage: i32, j: u32, operands: vec4f, scalars: vec4f) -> vec2f {
    return select(fold_identity(stage), TERMS(stage, operands, scalars), j < u32(args.n));
}

// Each step takes four elements, a quarter of the padded row apart. With the steps in bit-reversed
// order, a sum by halves joins neighbours, and needs one register for each bit of their count.
fn fold_share(stage: i32, share: Share, scalars: vec4f) -> vec2f {
    let row = share.row;
    var total = fold_identity(stage);
    if (row >= args.rows || SKIPPED) { return total; }
    // naga cannot pass a pointer to an element of an array.
    var held0: vec2f; var held1: vec2f; var held2: vec2f; var held3: vec2f;
    var held4: vec2f; var held5: vec2f; var held6: vec2f; var held7: vec2f;
    let quarter = u32(args.steps * args.width);
    for (var step = 0u; step < u32(args.steps); step++) {
        let turn = (reverseBits(step) >> 1u) >> countLeadingZeros(u32(args.steps));
        let j = share.lane + turn * u32(args.width) + vec4(0u, 1u, 2u, 3u) * quarter;
        let a = load_clamped(row, j.x);
        let b = load_clamped(row, j.y);
        let c = load_clamped(row, j.z);
        let d = load_clamped(row, j.w);
        total = fold_pair(
            stage,
            fold_pair(stage, terms_at(stage, j.x, a, scalars), terms_at(stage, j.z, c, scalars)),
            fold_pair(stage, terms_at(stage, j.y, b, scalars), terms_at(stage, j.w, d, scalars)),
        );
        _ = fold_carries(stage, step & 1u, &held0, &total)
            && fold_carries(stage, step & 2u, &held1, &total)
            && fold_carries(stage, step & 4u, &held2, &total)
            && fold_carries(stage, step & 8u, &held3, &total)
            && fold_carries(stage, step & 16u, &held4, &total)
            && fold_carries(stage, step & 32u, &held5, &total)
            && fold_carries(stage, step & 64u, &held6, &total)
            && fold_carries(stage, step & 128u, &held7, &total);
    }
    return total;
}

// Two loads are in flight, although a store might alias the next one.
fn store_share(share: Share, scalars: vec4f) {
    if (share.row >= args.rows) { return; }
    for (var j = share.lane; j < u32(args.n); j += 2u * u32(args.width)) {
        let next = j + u32(args.width);
        let a = load_clamped(share.row, j);
        let b = load_clamped(share.row, next);
        STORE(share.row, i32(j), a, scalars);
        if (next < u32(args.n)) { STORE(share.row, i32(next), b, scalars); }
    }
}

// `carried` (rows, 4) has the scalars that an earlier grid left.
fn scalars_so_far(unclamped: i32) -> vec4f {
    let row = min(unclamped, args.rows - 1);
    if (!has_carried || args.resumes == 0) { return START(row); }
    let at = 4 * row;
    return vec4(load_carried(at), load_carried(at + 1), load_carried(at + 2), load_carried(at + 3));
}

// A workgroup has one row or several. Its first threads finish one each, so that few warps run that
// arithmetic, which is in software float64.
fn reduce_rows(group: i32, lane: i32) {
    let rows = THREADS / args.width;
    let share = share_of(u32(group) * u32(THREADS) + u32(lane));
    let slot = share.row - group * rows;
    let finished_row = group * rows + lane;
    let finishes = lane < rows && finished_row < args.rows;
    var scalars = scalars_so_far(share.row);
    var finished = scalars_so_far(group * rows + min(lane, rows - 1));
    for (var stage = args.stage; stage < args.stop; stage++) {
        row_parts[i32(share.lane) * rows + slot] = fold_share(stage, share, scalars);
        for (var half = THREADS / 2; half >= rows; half >>= 1u) {
            workgroupBarrier();
            if (lane < half) {
                row_parts[lane] = fold_pair(stage, row_parts[lane], row_parts[lane + half]);
            }
        }
        if (finishes) {
            // Adding +0 gives a zero the same sign with any padding.
            let totals = fold_pair(first_sum_stage, row_parts[lane], vec2f());
            finished = FINISH(stage, finished_row, totals, finished);
            row_scalars[lane] = finished;
        }
        workgroupBarrier();
        scalars = row_scalars[slot];
    }
    if (has_carried && finishes) {
        for (var k = 0; k < 4; k++) { store_carried(4 * finished_row + k, finished[k]); }
    }
    if (STORES) { store_share(share, scalars); }
}

// For rows that several workgroups share. Each thread's totals go to `parts` (rows, width, 2).
fn fold_into_parts(thread: i32) {
    let share = share_of(u32(thread));
    if (share.row >= args.rows) { return; }
    let total = fold_share(args.stage, share, scalars_so_far(share.row));
    let at = 2 * (share.row * args.width + i32(share.lane));
    store_parts(at, total.x);
    store_parts(at + 1, total.y);
}

fn store_rows(thread: i32) {
    let share = share_of(u32(thread));
    store_share(share, scalars_so_far(share.row));
}

// The functions of a kernel that folds `earlier_parts`, and those that a kernel may leave out.

fn part_load(row: i32, j: i32) -> vec4f {
    let at = 2 * (row * args.n + j);
    return vec4(load_earlier_parts(at), load_earlier_parts(at + 1), 0.0, 0.0);
}

fn part_terms(stage: i32, operands: vec4f, scalars: vec4f) -> vec2f {
    return operands.xy;
}

fn start_from_zero(row: i32) -> vec4f {
    return vec4f();
}

fn store_nothing(row: i32, j: i32, operands: vec4f, scalars: vec4f) {}
