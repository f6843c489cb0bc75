// float64 in software, rounded to nearest and ties to even, with subnormals. A driver may inline
// every call and count every iteration, so these are short, and have no branch and no loop.

// The IEEE 754 bits, with the low word first.
alias F64 = vec2<u32>;

fn f64_sign_bit(x: F64) -> u32 {
    return x.y & 0x80000000u;
}

fn f64_abs(x: F64) -> F64 {
    return F64(x.x, x.y & 0x7fffffffu);
}

fn f64_negate(x: F64) -> F64 {
    return F64(x.x, x.y ^ 0x80000000u);
}

fn f64_copysign(x: F64, signed_as: F64) -> F64 {
    return F64(x.x, (x.y & 0x7fffffffu) | f64_sign_bit(signed_as));
}

// The high word of |x|, with a sticky bit. It tells zero, infinity and NaN apart as all 64 bits do.
fn f64_magnitude(x: F64) -> u32 {
    return (x.y & 0x7fffffffu) | min(x.x, 1u);
}

fn f64_ordered(a: F64, b: F64) -> bool {
    return max(f64_magnitude(a), f64_magnitude(b)) <= 0x7ff00000u;
}

// An integer that rises with x, and is the same for both zeros.
fn f64_key(x: F64) -> I64 {
    return i64_negate_if(f64_abs(x), i64_is_negative(x));
}

fn f64_equal(a: F64, b: F64) -> bool {
    return (all(a == b) | i64_is_zero(f64_abs(a | b))) & f64_ordered(a, b);
}

fn f64_less(a: F64, b: F64) -> bool {
    return i64_less(f64_key(a), f64_key(b)) & f64_ordered(a, b);
}

fn f64_less_equal(a: F64, b: F64) -> bool {
    return !i64_less(f64_key(b), f64_key(a)) & f64_ordered(a, b);
}

// A finite magnitude is mantissa 2^(exponent - 1075).
struct F64Parts {
    exponent: i32,
    mantissa: I64,
}

fn f64_parts(size: F64) -> F64Parts {
    let exponent = max(size.y >> 20u, 1u);
    return F64Parts(i32(exponent), I64(size.x, size.y - ((exponent - 1u) << 20u)));
}

// With bit 52 of the mantissa set, for a subnormal too.
fn f64_normal_parts(size: F64) -> F64Parts {
    let x = f64_parts(size);
    let places = u64_leading_zeros(x.mantissa) - 11u;
    return F64Parts(x.exponent - i32(places), i64_shift_left(x.mantissa, places));
}

// By any number of places. The last bit is sticky: it is set if anything was lost below it.
fn u64_shift_sticky(x: I64, places: u32) -> I64 {
    let n = min(places, 63u) & 31u;
    let words = select(vec3(0u, x), vec3(x, 0u), places > 31u);
    let lost = words.x | ((words.y << 1u) << (31u - n));
    return I64((words.y >> n) | ((words.z << 1u) << (31u - n)) | min(lost, 1u), words.z >> n);
}

// Rounds mantissa 2^(exponent - 1085). The leading bit is 62, or lower with an exponent of 1.
fn f64_pack(exponent: i32, mantissa: I64) -> F64 {
    let sum = i64_add(mantissa, I64(0x1ffu + ((mantissa.x >> 10u) & 1u), 0u));
    let high = (sum.y >> 10u) + (u32(exponent - 1) << 20u);
    let finite = F64((sum.x >> 10u) | (sum.y << 22u), high);
    return select(finite, F64(0u, 0x7ff00000u), exponent > 2046);
}

// The same for any exponent, where the leading bit is 62 or 63.
fn f64_round(exponent: i32, mantissa: I64) -> F64 {
    let places = max(1 - exponent, i32(mantissa.y >> 31u));
    return f64_pack(exponent + places, u64_shift_sticky(mantissa, u32(places)));
}

// A result's magnitude is `finite` unless it is zero or infinite, and is NaN if it is both.
fn f64_result(sign_bit: u32, finite: F64, is_zero: bool, is_infinite: bool) -> F64 {
    let special = select(0u, select(0x7ff00000u, 0x7ff80000u, is_zero), is_infinite);
    return select(finite, F64(0u, special), is_zero | is_infinite) | F64(0u, sign_bit);
}

fn f64_add(a: F64, b: F64) -> F64 {
    let swap = u64_less(f64_abs(a), f64_abs(b));
    let large = select(a, b, swap);
    let x = f64_parts(f64_abs(large));
    let y = f64_parts(f64_abs(select(b, a, swap)));
    let first = I64(x.mantissa.x << 9u, (x.mantissa.y << 9u) | (x.mantissa.x >> 23u));
    let second = I64(y.mantissa.x << 9u, (y.mantissa.y << 9u) | (y.mantissa.x >> 23u));
    let aligned = u64_shift_sticky(second, u32(x.exponent - y.exponent));
    let sum = select(i64_add(first, aligned), i64_subtract(first, aligned), i64_is_negative(a ^ b));
    let places = min(u64_leading_zeros(sum) - 1u, u32(x.exponent));
    let finite = f64_pack(x.exponent + 1 - i32(places), i64_shift_left(sum, places));

    let cancels = i64_is_zero(sum);
    let sign_bit = select(large.y, a.y & b.y, cancels) & 0x80000000u;
    let magnitude = f64_magnitude(large);
    let is_zero = cancels | (magnitude > 0x7ff00000u);
    return f64_result(sign_bit, finite, is_zero, magnitude >= 0x7ff00000u);
}

fn f64_subtract(a: F64, b: F64) -> F64 {
    return f64_add(a, f64_negate(b));
}

// Digits of 14 bits, so that a column of their products fits in a word.
fn f64_digits(mantissa: I64) -> vec4<u32> {
    let middle = (mantissa.x >> 28u) | (mantissa.y << 4u);
    return vec4(vec3(mantissa.x, mantissa.x >> 14u, middle) & vec3(0x3fffu), mantissa.y >> 10u);
}

// Only the smaller factor is normalised. If the other is subnormal too, the product is zero anyway.
fn f64_multiply(a: F64, b: F64) -> F64 {
    let swap = f64_magnitude(a) < f64_magnitude(b);
    let x = f64_parts(f64_abs(select(a, b, swap)));
    let y = f64_normal_parts(f64_abs(select(b, a, swap)));
    let p = f64_digits(x.mantissa);
    let q = f64_digits(y.mantissa);
    let c0 = p.x * q.x;
    let c1 = p.x * q.y + p.y * q.x + (c0 >> 14u);
    let c2 = p.x * q.z + p.y * q.y + p.z * q.x + (c1 >> 14u);
    let c3 = p.x * q.w + p.y * q.z + p.z * q.y + p.w * q.x + (c2 >> 14u);
    let c4 = p.y * q.w + p.z * q.z + p.w * q.y + (c3 >> 14u);
    let c5 = p.z * q.w + p.w * q.z + (c4 >> 14u);
    let sticky = min((c0 | c1 | c2) & 0x3fffu, 1u);
    let low = sticky | (c3 & 0x3fffu) | ((c4 & 0x3fffu) << 14u) | (c5 << 28u);
    let product = I64(low, (c5 >> 4u) + ((p.w * q.w) << 10u));
    let finite = f64_round(x.exponent + y.exponent - 1023, product);

    let largest = max(f64_magnitude(a), f64_magnitude(b));
    let is_zero = i64_is_zero(y.mantissa) | (largest > 0x7ff00000u);
    return f64_result(f64_sign_bit(a ^ b), finite, is_zero, largest >= 0x7ff00000u);
}

// A quotient or a root so far, and its remainder. That is small, and so exact though terms wrap.
struct Approximation {
    near: I64,
    rest: I64,
}

// Cuts one that is less than 1 off down to the true value, and gives it a sticky bit.
fn u64_truncated(x: Approximation, places: u32) -> I64 {
    let below = i64_subtract(x.near, I64(x.rest.y >> 31u, 0u));
    return i64_shift_left(below, places) | I64(u32(!i64_is_zero(x.rest)), 0u);
}

// Appends a signed digit to a quotient. `inverse` is about 2^24 / divisor.
fn quotient_step(x: Approximation, divisor: I64, inverse: f32, places: u32) -> Approximation {
    let rest = f32(i32(u64_shift_right(x.rest, 24u).x));
    let digit = i64_from_i32(nearest_i32(rest * inverse * f32(1u << places)));
    return Approximation(
        i64_add(i64_shift_left(x.near, places), digit),
        i64_subtract(i64_shift_left(x.rest, places), i64_multiply(digit, divisor)),
    );
}

fn f64_divide(a: F64, b: F64) -> F64 {
    let x = f64_normal_parts(f64_abs(a));
    let y = f64_normal_parts(f64_abs(b));
    let inverse = estimate_reciprocal(f32(u64_shift_right(y.mantissa, 24u).x));
    var quotient = quotient_step(Approximation(I64(), x.mantissa), y.mantissa, inverse, 18u);
    quotient = quotient_step(quotient, y.mantissa, inverse, 18u);
    quotient = quotient_step(quotient, y.mantissa, inverse, 18u);
    let finite = f64_round(x.exponent - y.exponent + 1022, u64_truncated(quotient, 9u));

    let unordered = !f64_ordered(a, b);
    let is_zero = (f64_magnitude(a) == 0u) | (f64_magnitude(b) == 0x7ff00000u) | unordered;
    let is_infinite = (f64_magnitude(b) == 0u) | (f64_magnitude(a) == 0x7ff00000u) | unordered;
    return f64_result(f64_sign_bit(a ^ b), finite, is_zero, is_infinite);
}

// A step of Newton's method that makes a root 14 bits longer. `slope` is about 2^25 / near.
fn root_step(x: Approximation, slope: f32) -> Approximation {
    let rest = f32(i32(x.rest.y)) * 0x1p20f + f32(x.rest.x >> 12u);
    let digit = i64_from_i32(nearest_i32(rest * slope));
    let longer = i64_shift_left(x.near, 14u);
    let near = i64_add(longer, digit);
    let gained = i64_multiply(digit, i64_add(longer, near));
    return Approximation(near, i64_subtract(i64_shift_left(x.rest, 28u), gained));
}

fn f64_sqrt(a: F64) -> F64 {
    let x = f64_normal_parts(f64_abs(a));
    let square = i64_shift_left(x.mantissa, u32(~x.exponent & 1));
    let estimate = estimate_root(f32(u64_shift_right(square, 24u).x)) * 0x1p12f;
    let slope = estimate_reciprocal(estimate) * 0x1p25f;
    let near = I64(u32(estimate), 0u);
    var root = Approximation(near, i64_subtract(square, i64_multiply(near, near)));
    root = root_step(root_step(root, slope), slope * 0x1p-14f);
    let finite = f64_pack((x.exponent + 1023) >> 1u, u64_truncated(root, 8u));

    let magnitude = f64_magnitude(a);
    let invalid = (magnitude > 0x7ff00000u) | (i64_is_negative(a) & (magnitude != 0u));
    let is_infinite = (magnitude == 0x7ff00000u) | invalid;
    return f64_result(f64_sign_bit(a), finite, (magnitude == 0u) | invalid, is_infinite);
}

fn f64_from_f32(a: f32) -> F64 {
    let x = f32_parts(a);
    let finite = F64(x.mantissa << 29u, (x.mantissa >> 3u) + (u32(x.exponent + 895) << 20u));
    let is_zero = (f32_magnitude(a) == 0u) | is_nan(a);
    return f64_result(f32_sign_bit(a), finite, is_zero, f32_magnitude(a) >= 0x7f800000u);
}

fn f32_from_f64(a: F64) -> f32 {
    let mantissa = 0x80000000u | (a.y << 11u) | (a.x >> 21u) | min(a.x & 0x1fffffu, 1u);
    let bits = f32_round(i32((a.y >> 20u) & 0x7ffu) - 897, mantissa);
    let size = select(bits, 0x7fc00000u, f64_magnitude(a) > 0x7ff00000u);
    return f32_from_bits(size | f64_sign_bit(a));
}

fn f64_from_u64(x: I64) -> F64 {
    let places = u64_leading_zeros(x);
    return select(f64_round(1085 - i32(places), i64_shift_left(x, places)), F64(), i64_is_zero(x));
}

fn f64_from_i64(x: I64) -> F64 {
    return f64_copysign(f64_from_u64(i64_abs(x)), x);
}

// Truncates. As in C, the result must be in range.
fn i64_from_f64(a: F64) -> I64 {
    let x = f64_parts(f64_abs(a));
    let whole = u64_shift_right(i64_shift_left(x.mantissa, 11u), u32(1086 - x.exponent));
    return i64_negate_if(select(whole, I64(), x.exponent < 1023), i64_is_negative(a));
}
