// Layer norm, RMS norm and batch norm, as kernels of rows.wgsl. The scalars start with the mean,
// and the operands start with x. `args.size` is the count of a row's elements.

fn norm_load(row: i32, j: i32) -> vec4f {
    return vec4(load_x(row * args.n + j), load_weight(j), load_bias(j), 0.0);
}

// The sum of x comes first, and then that of the squares about the mean.
fn norm_terms(stage: i32, operands: vec4f, scalars: vec4f) -> vec2f {
    let centered = f32_subtract(operands.x, scalars.x);
    return vec2(select(f32_multiply(centered, centered), centered, stage == first_sum_stage), 0.0);
}

// After the mean comes rstd.
fn norm_finish(stage: i32, row: i32, totals: vec2f, scalars: vec4f) -> vec4f {
    let sum = f64_from_f32(totals.x);
    if (stage == first_sum_stage) { return vec4(pk_norm_mean(sum, args.size), 0.0, 0.0, 0.0); }
    let rstd = pk_norm_rstd(sum, args.size, args.eps);
    store_stats(2 * row, scalars.x);
    store_stats(2 * row + 1, rstd);
    return vec4(scalars.x, rstd, 0.0, 0.0);
}

fn normalised(x: f32, stats: vec2f) -> f32 {
    return f32_multiply(f32_subtract(x, stats.x), stats.y);
}

fn norm_store(row: i32, j: i32, operands: vec4f, scalars: vec4f) {
    var y = normalised(operands.x, scalars.xy);
    if (has_weight) { y = f32_multiply(y, operands.y); }
    if (has_bias) { y = f32_add(y, operands.z); }
    store_y(row * args.n + j, y);
}

fn norm_stats(row: i32) -> vec4f {
    return vec4(load_stats(2 * row), load_stats(2 * row + 1), 0.0, 0.0);
}

// After x come the gradient of the normalised x, and the addend.
fn norm_grad_load(row: i32, j: i32) -> vec4f {
    let at = row * args.n + j;
    var u = load_g(at);
    if (has_weight) { u = f32_multiply(u, load_weight(j)); }
    return vec4(load_x(at), u, load_addend(at), 0.0);
}

// The sums of a gradient u, and of u * (x - mean).
fn norm_grad_terms(stage: i32, operands: vec4f, scalars: vec4f) -> vec2f {
    return vec2(operands.y, f32_multiply(operands.y, f32_subtract(operands.x, scalars.x)));
}

// After the mean and rstd come the slopes.
fn norm_grad_finish(stage: i32, row: i32, totals: vec2f, scalars: vec4f) -> vec4f {
    let slopes = pk_layer_norm_slopes(
        f64_from_f32(totals.x), f64_from_f32(totals.y), args.size, scalars.y, args.center);
    return vec4(scalars.xy, slopes.shift, slopes.slope);
}

fn norm_grad_store(row: i32, j: i32, operands: vec4f, scalars: vec4f) {
    let slope = f32_multiply(normalised(operands.x, scalars.xy), scalars.w);
    var dx = f32_multiply(f32_subtract(f32_subtract(operands.y, scalars.z), slope), scalars.y);
    if (has_addend) { dx = f32_add(AS_STORED(dx), operands.z); }
    store_dx(row * args.n + j, dx);
}

// The parameters' gradients are sums down the columns, of g and of g times the normalised x.
fn norm_column_load(column: i32, row: i32) -> vec4f {
    let at = row * args.rows + column;
    let g = load_g(at);
    return vec4(g, f32_multiply(g, normalised(load_x(at), norm_stats(row).xy)), 0.0, 0.0);
}

fn norm_column_finish(stage: i32, column: i32, totals: vec2f, scalars: vec4f) -> vec4f {
    store_dbias(column, totals.x);
    store_dweight(column, totals.y);
    return scalars;
}

// Where element j of a channel lies in x (outer, channels, inner).
fn in_channel(channel: i32, j: i32) -> i32 {
    var sample = j;
    let within = pop_index(&sample, args.inner);
    return (sample * args.rows + channel) * args.inner + within;
}

fn batch_load(channel: i32, j: i32) -> vec4f {
    let at = in_channel(channel, j);
    return vec4(load_x(at), load_g(at), 0.0, 0.0);
}

// The first stage estimates the mean. The second sums about that estimate, and so corrects it, and
// leaves a variance that nothing cancels in.
fn batch_stats_terms(stage: i32, operands: vec4f, scalars: vec4f) -> vec2f {
    let centered = f32_subtract(operands.x, scalars.x);
    return vec2(centered, f32_multiply(centered, centered));
}

fn batch_stats_start(channel: i32) -> vec4f {
    return vec4(load_x(channel * args.inner), 0.0, 0.0, 0.0);
}

fn batch_stats_finish(stage: i32, channel: i32, totals: vec2f, scalars: vec4f) -> vec4f {
    var mean: f32;
    var variance: f32;
    pk_batch_stats(
        &mean, &variance, scalars.x, f64_from_f32(totals.x), f64_from_f32(totals.y), args.size);
    if (stage == first_sum_stage) {
        return vec4(select(scalars.x, mean, f32_less(f32_abs(mean), infinity())), 0.0, 0.0, 0.0);
    }
    store_mean(channel, mean);
    store_variance(channel, variance);
    return scalars;
}

// After the mean come the scale and the slopes.
fn batch_norm_grad_start(channel: i32) -> vec4f {
    return vec4(load_mean(channel), load_scale(channel), 0.0, 0.0);
}

fn batch_norm_grad_finish(stage: i32, channel: i32, totals: vec2f, scalars: vec4f) -> vec4f {
    let rstd = load_rstd(channel);
    store_dbias(channel, totals.x);
    store_dweight(channel, f32_multiply(totals.y, rstd));
    let slopes =
        pk_batch_norm_slopes(f64_from_f32(totals.x), f64_from_f32(totals.y), args.size, rstd);
    return vec4(scalars.xy, slopes.shift, slopes.slope);
}

fn batch_norm_grad_store(channel: i32, j: i32, operands: vec4f, scalars: vec4f) {
    let centered = f32_subtract(operands.x, scalars.x);
    let slopes = pk_norm_slopes(scalars.z, scalars.w);
    store_dx(in_channel(channel, j), pk_batch_norm_dx(operands.y, centered, slopes, scalars.y));
}
