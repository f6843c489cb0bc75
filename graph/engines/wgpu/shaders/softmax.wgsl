// Softmax, its logarithms and cross-entropy, as kernels of rows.wgsl. The scalars start with the
// shift, which is the row's maximum, and the operands start with x.

fn shifted_exp(x: f32, shift: f32) -> f32 {
    return pk_exp(f32_subtract(x, shift));
}

fn softmax_load(row: i32, j: i32) -> vec4f {
    return vec4(load_x(row * args.n + j), 0.0, 0.0, 0.0);
}

// The maximum passes over a NaN, which then reaches the sum.
fn softmax_terms(stage: i32, operands: vec4f, scalars: vec4f) -> vec2f {
    let x = operands.x;
    if (stage == max_stage) { return vec2(select(x, f32_negate(infinity()), is_nan(x)), 0.0); }
    return vec2(shifted_exp(x, scalars.x), 0.0);
}

// After the shift come the reciprocal of the sum, and its logarithm.
fn softmax_finish(stage: i32, row: i32, totals: vec2f, scalars: vec4f) -> vec4f {
    let reduces = args.kind == PK_SOFTMAX_LOGSUMEXP;
    if (stage == max_stage) {
        let unshifted = reduces && f32_equal(f32_abs(totals.x), infinity());
        return vec4(select(totals.x, 0.0, unshifted), 0.0, 0.0, 0.0);
    }
    let sum = f64_from_f32(totals.x);
    let log_sum = pk_log_of_sum(sum);
    if (reduces) { store_y(row, f32_add(scalars.x, log_sum)); }
    return vec4(scalars.x, pk_softmax_factor(sum), log_sum, 0.0);
}

fn softmax_store(row: i32, j: i32, operands: vec4f, scalars: vec4f) {
    var y = f32_subtract(f32_subtract(operands.x, scalars.x), scalars.z);
    if (args.kind == PK_SOFTMAX_PLAIN) {
        y = f32_multiply(shifted_exp(operands.x, scalars.x), scalars.y);
    }
    store_y(row * args.n + j, y);
}

// The operands are y and g, and the one scalar is the sum.
fn softmax_grad_load(row: i32, j: i32) -> vec4f {
    return vec4(load_y(row * args.n + j), load_g(row * args.n + j), 0.0, 0.0);
}

fn softmax_grad_terms(stage: i32, operands: vec4f, scalars: vec4f) -> vec2f {
    let weight = select(1.0, operands.x, args.kind == PK_SOFTMAX_PLAIN);
    return vec2(f32_multiply(operands.y, weight), 0.0);
}

fn softmax_grad_finish(stage: i32, row: i32, totals: vec2f, scalars: vec4f) -> vec4f {
    return vec4(totals.x, 0.0, 0.0, 0.0);
}

fn softmax_grad_store(row: i32, j: i32, operands: vec4f, scalars: vec4f) {
    var dx = f32_multiply(f32_subtract(operands.y, scalars.x), operands.x);
    if (args.kind == PK_SOFTMAX_LOG) {
        dx = f32_subtract(operands.y, f32_multiply(pk_exp(operands.x), scalars.x));
    }
    store_dx(row * args.n + j, dx);
}

// After the shift come the maximum itself, and the gradient's factor.
fn logsumexp_grad_finish(stage: i32, row: i32, totals: vec2f, scalars: vec4f) -> vec4f {
    if (stage == max_stage) { return vec4(pk_logsumexp_grad_shift(totals.x), totals.x, 0.0, 0.0); }
    let factor = pk_logsumexp_grad_factor(load_g(row), scalars.y, f64_from_f32(totals.x));
    return vec4(scalars.xy, factor, 0.0);
}

fn logsumexp_grad_store(row: i32, j: i32, operands: vec4f, scalars: vec4f) {
    store_dx(row * args.n + j, f32_multiply(shifted_exp(operands.x, scalars.x), scalars.z));
}

fn is_ignored(row: i32) -> bool {
    return all(load_targets(row) == args.ignored);
}

fn cross_entropy_finish(stage: i32, row: i32, totals: vec2f, scalars: vec4f) -> vec4f {
    if (stage == max_stage) { return vec4(totals.x, 0.0, 0.0, 0.0); }
    var stats = vec2f();
    var loss = 0.0;
    if (!is_ignored(row)) {
        stats = vec2(scalars.x, pk_log_of_sum(f64_from_f32(totals.x)));
        loss = pk_row_loss(load_x(row * args.classes + i32(load_targets(row).x)), stats.x, stats.y);
    }
    store_losses(row, loss);
    store_stats(2 * row, stats.x);
    store_stats(2 * row + 1, stats.y);
    return scalars;
}

// The losses are added in float64, so that the places of ignored rows do not show in the result.
struct LossTotal {
    sum: F64,
    count: u32,
}

var<workgroup> loss_totals: array<LossTotal, THREADS>;

fn add_losses(a: LossTotal, b: LossTotal) -> LossTotal {
    return LossTotal(f64_add(a.sum, b.sum), a.count + b.count);
}

fn loss_of_row(i: i32) -> LossTotal {
    return LossTotal(f64_from_f32(load_losses(i)), u32(!is_ignored(i)));
}

fn loss_of_chunk(i: i32) -> LossTotal {
    return LossTotal(load_losses(i), load_targets(i).x);
}

// A workgroup adds up a chunk of rows, or of earlier chunks. SUM is what it stores of the total.
fn total_loss(group: i32, lane: i32) {
    const lanes = 64;
    let first = group * args.chunk;
    var total = LossTotal();
    for (var i = lane; lane < lanes && i < min(args.chunk, args.size - first); i += lanes) {
        total = add_losses(total, TERM(first + i));
    }
    for (var half = lanes / 2; half > 0; half >>= 1u) {
        if (lane >= half) { loss_totals[lane] = total; }
        workgroupBarrier();
        if (lane < half) { total = add_losses(total, loss_totals[lane + half]); }
        workgroupBarrier();
    }
    if (lane == 0) {
        let count = I64(total.count, 0u);
        store_count(group, count);
        store_sums(group, Type_sums(SUM));
    }
}

// Of this thread's row, or -1 if that is ignored.
var<private> target_class: i32;

// After the shift come the slopes' factor and scale.
fn cross_entropy_grad_start(row: i32) -> vec4f {
    target_class = select(i32(load_targets(row).x), -1, is_ignored(row));
    let g = load_g(select(0, row, args.reduction == PK_LOSS_NONE));
    let slopes = pk_loss_slopes_of(g, load_stats(2 * row + 1), load_count(0), args.reduction);
    return vec4(load_stats(2 * row), slopes.factor, slopes.scale, 0.0);
}

fn cross_entropy_grad_store(row: i32, j: i32, operands: vec4f, scalars: vec4f) {
    let share = f32_multiply(shifted_exp(operands.x, scalars.x), scalars.y);
    let dx = select(share, f32_subtract(share, scalars.z), j == target_class);
    store_dx(row * args.n + j, select(dx, 0.0, target_class < 0));
}
