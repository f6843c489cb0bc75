// For a driver that flushes subnormals. Each `x_unflushed` can be linked in place of `x`, and gives
// IEEE 754's result without handing the driver a subnormal that matters, or asking it for one.

// x 2^64, for a small x.
fn f32_raised(x: f32) -> f32 {
    let size = f32_magnitude(x);
    let raised = select(size + (64u << 23u), bitcast<u32>(f32(size) * 0x1p-85f), size < 0x800000u);
    return bitcast<f32>(raised | f32_sign_bit(x));
}

// x 2^-64, where that is exact.
fn f32_lowered(x: f32) -> f32 {
    let size = f32_magnitude(x);
    let lowered = select(size - (64u << 23u), u32(f32_abs(x) * 0x1p85f), size < (65u << 23u));
    return f32_from_bits(lowered | f32_sign_bit(x));
}

// Beside a term of 2^-100 or more, a subnormal is lost in the rounding, and the sum is never one.
fn f32_add_unflushed(a: f32, b: f32) -> f32 {
    if max(f32_magnitude(a), f32_magnitude(b)) < (27u << 23u) {
        return f32_lowered(opaque(opaque(f32_raised(a)) + opaque(f32_raised(b))));
    }
    return opaque(opaque(a) + opaque(b));
}

fn f32_multiply_unflushed(a: f32, b: f32) -> f32 {
    let product = opaque(opaque(a) * opaque(b));
    let smaller = min(f32_magnitude(a), f32_magnitude(b));
    if (smaller == 0u) | (min(smaller, f32_magnitude(product)) > 0x800000u) {
        return product;
    }
    let x = f32_parts(a);
    let y = f32_parts(b);
    let exact = i64_multiply(I64(x.mantissa << 8u, 0u), I64(y.mantissa << 8u, 0u));
    let finite = f32_round(x.exponent + y.exponent - 127, exact.y | min(exact.x, 1u));
    let larger = max(f32_magnitude(a), f32_magnitude(b));
    let size = select(finite, larger, larger >= 0x7f800000u);
    return f32_from_bits(size | (f32_sign_bit(a) ^ f32_sign_bit(b)));
}

// An integer that rises with x, and is the same for both zeros.
fn f32_key(x: f32) -> i32 {
    return select(i32(f32_magnitude(x)), -i32(f32_magnitude(x)), f32_sign_bit(x) != 0u);
}

fn f32_equal_unflushed(a: f32, b: f32) -> bool {
    return (f32_key(a) == f32_key(b)) & f32_ordered(a, b);
}

fn f32_less_unflushed(a: f32, b: f32) -> bool {
    return (f32_key(a) < f32_key(b)) & f32_ordered(a, b);
}

fn f32_less_equal_unflushed(a: f32, b: f32) -> bool {
    return (f32_key(a) <= f32_key(b)) & f32_ordered(a, b);
}
