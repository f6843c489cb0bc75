// float32 as IEEE 754 has it. WGSL lets a driver reassociate and contract, assume that no number is
// NaN or infinite, and be some ULPs off in a quotient or a root. So the driver only adds,
// multiplies and compares, on numbers hidden from its compiler, and the rest is done on the bits.

// Every entry point first sets this to a zero that it reads from memory.
var<private> opaque_zero: u32;

// An optimisation barrier. Two in a row fold into one, where two exclusive ors would cancel.
fn opaque(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) | opaque_zero);
}

// A constant expression may not be NaN or infinite, and this is never one.
fn f32_from_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits | opaque_zero);
}

fn infinity() -> f32 {
    return f32_from_bits(0x7f800000u);
}

fn nan() -> f32 {
    return f32_from_bits(0x7fc00000u);
}

fn f32_magnitude(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

fn f32_sign_bit(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x80000000u;
}

fn is_nan(x: f32) -> bool {
    return f32_magnitude(x) > 0x7f800000u;
}

fn f32_negate(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) ^ 0x80000000u);
}

fn f32_abs(x: f32) -> f32 {
    return bitcast<f32>(f32_magnitude(x));
}

fn f32_copysign(x: f32, signed_as: f32) -> f32 {
    return bitcast<f32>(f32_magnitude(x) | f32_sign_bit(signed_as));
}

fn f32_add(a: f32, b: f32) -> f32 {
    return opaque(opaque(a) + opaque(b));
}

// The sign is flipped behind the barrier, so that x - x is not folded to zero.
fn f32_subtract(a: f32, b: f32) -> f32 {
    return f32_add(a, f32_negate(b));
}

fn f32_multiply(a: f32, b: f32) -> f32 {
    return opaque(opaque(a) * opaque(b));
}

fn f32_ordered(a: f32, b: f32) -> bool {
    return !(is_nan(a) | is_nan(b));
}

// The driver compares, so that one which flushes subnormals in arithmetic does so here too.
fn f32_equal(a: f32, b: f32) -> bool {
    return (opaque(a) == opaque(b)) & f32_ordered(a, b);
}

fn f32_less(a: f32, b: f32) -> bool {
    return (opaque(a) < opaque(b)) & f32_ordered(a, b);
}

fn f32_less_equal(a: f32, b: f32) -> bool {
    return (opaque(a) <= opaque(b)) & f32_ordered(a, b);
}

// A finite number other than zero is mantissa 2^(exponent - 150), with bit 23 of the mantissa set.
struct F32Parts {
    exponent: i32,
    mantissa: u32,
}

fn f32_parts(x: f32) -> F32Parts {
    let size = f32_magnitude(x);
    let exponent = max(size >> 23u, 1u);
    let mantissa = size - ((exponent - 1u) << 23u);
    let places = countLeadingZeros(mantissa) - 8u;
    return F32Parts(i32(exponent) - i32(places), mantissa << places);
}

// Rounds mantissa 2^(exponent - 157) to nearest and ties to even. The mantissa's leading bit is 30
// or 31, and it has a sticky bit: a low one that is set if anything was lost below it.
fn f32_round(exponent: i32, mantissa: u32) -> u32 {
    let places = u32(clamp(1 - exponent, i32(mantissa >> 31u), 31));
    let shifted = mantissa >> places;
    let kept = shifted | u32((shifted << places) != mantissa);
    let rounded = (kept + 0x3fu + ((kept >> 7u) & 1u)) >> 7u;
    let field = u32(clamp(exponent + i32(places) - 1, 0, 254));
    return min((field << 23u) + rounded, 0x7f800000u);
}

// The only inexact functions that the driver is asked for. WGSL promises 2.5 ULP for the first, and
// about 4.5 for the second.
fn estimate_reciprocal(x: f32) -> f32 {
    return 1.0 / x;
}

fn estimate_root(x: f32) -> f32 {
    return sqrt(x);
}

fn nearest_i32(x: f32) -> i32 {
    return i32(round(x));
}

// An integer that is less than 1 from a quotient or a root, cut down to it and given a sticky bit.
fn u32_truncated(near: i32, rest: i32) -> u32 {
    return (u32(near - i32(rest < 0)) << 1u) | u32(rest != 0);
}

// Correctly rounded. The remainder of an estimate is small, so it is exact though its terms wrap.
fn f32_divide(a: f32, b: f32) -> f32 {
    let x = f32_parts(a);
    let y = f32_parts(b);
    let inverse = estimate_reciprocal(f32(y.mantissa));
    let dividend = i32(x.mantissa << 25u);
    var near = i32(f32(x.mantissa) * inverse * 0x1p25f);
    near += nearest_i32(f32(dividend - near * i32(y.mantissa)) * inverse);
    let quotient = u32_truncated(near, dividend - near * i32(y.mantissa)) << 5u;
    var bits = f32_round(x.exponent - y.exponent + 126, quotient);

    let is_infinite = (f32_magnitude(a) == 0x7f800000u) | (f32_magnitude(b) == 0u);
    let is_zero = (f32_magnitude(b) == 0x7f800000u) | (f32_magnitude(a) == 0u);
    bits = select(select(bits, 0u, is_zero), 0x7f800000u, is_infinite);
    bits = select(bits, 0x7fc00000u, (is_zero & is_infinite) | !f32_ordered(a, b));
    return f32_from_bits(bits | (f32_sign_bit(a) ^ f32_sign_bit(b)));
}

// Correctly rounded, in the same way.
fn f32_sqrt(a: f32) -> f32 {
    let x = f32_parts(a);
    let mantissa = x.mantissa << u32(~x.exponent & 1);
    let square = i32(mantissa << 25u);
    let estimate = estimate_root(f32(mantissa) * 0x1p25f);
    var near = i32(estimate);
    near += nearest_i32(f32(square - near * near) * estimate_reciprocal(2.0 * estimate));
    let root = u32_truncated(near, square - near * near) << 5u;
    let bits = f32_round((x.exponent + 127) >> 1u, root);

    let given = bitcast<u32>(a);
    let special = select(given, 0x7fc00000u, given > 0x80000000u);
    return f32_from_bits(select(special, bits, given - 1u < 0x7f7fffffu));
}

// WGSL's own conversion may round either way.
fn f32_from_u64(x: I64) -> f32 {
    let places = u64_leading_zeros(x);
    let normal = i64_shift_left(x, places);
    let bits = f32_round(189 - i32(places), normal.y | u32(normal.x != 0u));
    return f32_from_bits(select(bits, 0u, i64_is_zero(x)));
}

fn f32_from_i64(x: I64) -> f32 {
    return f32_copysign(f32_from_u64(i64_abs(x)), bitcast<f32>(x.y & 0x80000000u));
}
