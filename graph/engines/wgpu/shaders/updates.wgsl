// Gradient sums and the optimizers. A grid has `args.size` elements of one parameter.

fn element_at(group: i32, lane: i32, turn: i32) -> i32 {
    return (group * TURNS + turn) * THREADS + lane;
}

fn accumulate(group: i32, lane: i32) {
    for (var turn = 0; turn < TURNS; turn++) {
        let i = element_at(group, lane, turn);
        if (i >= args.size) { break; }
        var value = load_x(i);
        if (args.adds != 0) { value = f32_add(load_out(i), value); }
        store_out(i, value);
    }
}

// An update is two grids. In the first, one thread counts the step and works out its factors in
// float64. These functions serve that grid.

fn count_step() -> I64 {
    let count = RAISED;
    store_count(0, count);
    return AS_INTEGER(count);
}

fn hyperparameters() -> array<F64, PK_HYPER_COUNT> {
    var hyper: array<F64, PK_HYPER_COUNT>;
    for (var i = 0; i < PK_HYPER_COUNT; i++) { hyper[i] = load_hyper(i); }
    return hyper;
}

fn grad_scale(hyper: array<F64, PK_HYPER_COUNT>) -> f32 {
    if (args.clips == 0) { return pk_unclipped_grad_scale(hyper, args.maximize); }
    var squares = load_squares(0);
    return pk_grad_scale(hyper, &squares, args.maximize);
}

// By squaring, which takes a tenth of the code of a general power. Its error is that of changing
// the last bit of the base.
fn whole_power(base: F64, exponent: I64) -> F64 {
    var power = f64_from_f32(1.0);
    var square = base;
    for (var rest = exponent; !i64_is_zero(rest); rest = u64_shift_right(rest, 1u)) {
        power = select(power, f64_multiply(power, square), (rest.x & 1u) != 0u);
        square = f64_multiply(square, square);
    }
    return power;
}

fn adamw_factors(thread: i32) {
    let hyper = hyperparameters();
    let count = count_step();
    let f = pk_adamw_from_powers(hyper, grad_scale(hyper), args.decays, args.coupled,
                                 whole_power(hyper[PK_BETA1], count),
                                 whole_power(hyper[PK_BETA2], count));
    var factors = array(f.grad_scale, f.coupled_decay, f.decay_factor, f.one_minus_beta1, f.beta2,
                        f.one_minus_beta2, f.bias_correction2, f.eps, f.step_size);
    for (var i = 0; i < 9; i++) { store_factors(i, factors[i]); }
}

fn sgd_factors(thread: i32) {
    let hyper = hyperparameters();
    let f = pk_sgd_prepare(hyper, grad_scale(hyper), args.decays, count_step());
    var factors = array(f.grad_scale, f.lr, f.weight_decay, f.momentum, f.one_minus_dampening,
                        f32(f.nesterov), f32(f.first_step));
    for (var i = 0; i < 7; i++) { store_factors(i, factors[i]); }
}

// The second grid.

fn weight_before(i: i32) -> f32 {
    let stored = load_parameter(i);
    return select(stored, pk_master_if_current(load_master(i), stored), has_master);
}

fn store_weight(i: i32, weight: f32) {
    store_master(i, weight);
    store_parameter(i, weight);
}

fn adamw(group: i32, lane: i32) {
    let f = pk_adamw_factors(load_factors(0), load_factors(1), load_factors(2), load_factors(3),
                             load_factors(4), load_factors(5), load_factors(6), load_factors(7),
                             load_factors(8));
    for (var turn = 0; turn < TURNS; turn++) {
        let i = element_at(group, lane, turn);
        if (i >= args.size) { break; }
        var weight = weight_before(i);
        var m = load_m(i);
        var v = load_v(i);
        if (has_max_v) {
            var max_v = load_max_v(i);
            pk_amsgrad_update(f, load_grad(i), &weight, &m, &v, &max_v);
            store_max_v(i, max_v);
        } else {
            pk_adamw_update(f, load_grad(i), &weight, &m, &v);
        }
        store_m(i, m);
        store_v(i, v);
        store_weight(i, weight);
    }
}

fn sgd(group: i32, lane: i32) {
    let f = pk_sgd_factors(load_factors(0), load_factors(1), load_factors(2), load_factors(3),
                           load_factors(4), i32(load_factors(5)), i32(load_factors(6)));
    for (var turn = 0; turn < TURNS; turn++) {
        let i = element_at(group, lane, turn);
        if (i >= args.size) { break; }
        var weight = weight_before(i);
        if (has_buffer) {
            var velocity = load_buffer(i);
            pk_sgd_update(f, load_grad(i), &weight, &velocity);
            store_buffer(i, velocity);
        } else {
            pk_plain_sgd_update(f, load_grad(i), &weight);
        }
        store_weight(i, weight);
    }
}
