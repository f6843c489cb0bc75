// 64-bit integers, which core WGSL lacks. Signed and unsigned ones share a type, and wrap.

// The low word comes first, as it does in memory.
alias I64 = vec2<u32>;

fn i64_from_i32(x: i32) -> I64 {
    return I64(u32(x), u32(x >> 31u));
}

fn i64_add(a: I64, b: I64) -> I64 {
    let low = a.x + b.x;
    return I64(low, a.y + b.y + u32(low < a.x));
}

fn i64_subtract(a: I64, b: I64) -> I64 {
    return I64(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn i64_negate_if(x: I64, negate: bool) -> I64 {
    return select(x, i64_subtract(I64(), x), negate);
}

fn i64_is_negative(x: I64) -> bool {
    return x.y >= 0x80000000u;
}

fn i64_is_zero(x: I64) -> bool {
    return (x.x | x.y) == 0u;
}

fn i64_abs(x: I64) -> I64 {
    return i64_negate_if(x, i64_is_negative(x));
}

// WGSL has no high half of a product, so that is made of 16-bit pieces.
fn i64_multiply(a: I64, b: I64) -> I64 {
    let x = vec2(a.x & 0xffffu, a.x >> 16u);
    let y = vec2(b.x & 0xffffu, b.x >> 16u);
    let first = x.y * y.x + ((x.x * y.x) >> 16u);
    let second = x.x * y.y + (first & 0xffffu);
    let carried = x.y * y.y + (first >> 16u) + (second >> 16u);
    return I64(a.x * b.x, carried + a.x * b.y + a.y * b.x);
}

fn i64_equal(a: I64, b: I64) -> bool {
    return all(a == b);
}

fn u64_less(a: I64, b: I64) -> bool {
    return select(a.y < b.y, a.x < b.x, a.y == b.y);
}

fn i64_less(a: I64, b: I64) -> bool {
    return select(i32(a.y) < i32(b.y), a.x < b.x, a.y == b.y);
}

// Each shift is by fewer than 64 places.
fn i64_shift_left(x: I64, places: u32) -> I64 {
    let n = places & 31u;
    let low = x.x << n;
    return select(I64(low, (x.y << n) | ((x.x >> 1u) >> (31u - n))), I64(0u, low), places > 31u);
}

fn u64_shift_right(x: I64, places: u32) -> I64 {
    let n = places & 31u;
    let high = x.y >> n;
    return select(I64((x.x >> n) | ((x.y << 1u) << (31u - n)), high), I64(high, 0u), places > 31u);
}

fn i64_shift_right(x: I64, places: u32) -> I64 {
    let fill = I64(u32(i32(x.y) >> 31u));
    return u64_shift_right(x ^ fill, places) ^ fill;
}

fn u64_leading_zeros(x: I64) -> u32 {
    return countLeadingZeros(select(x.y, x.x, x.y == 0u)) + select(0u, 32u, x.y == 0u);
}

// The quotient in xy and the remainder in zw, with one iteration for each bit of the quotient.
// It ends for a b of zero too, since both sides of a select are evaluated.
fn u64_long_division(a: I64, b: I64) -> vec4<u32> {
    var quotient = I64();
    var rest = a;
    for (var place = i32(u64_leading_zeros(b)) - i32(u64_leading_zeros(a)); place >= 0; place--) {
        let part = i64_shift_left(b, u32(place));
        let fits = !u64_less(rest, part);
        rest = select(rest, i64_subtract(rest, part), fits);
        quotient = i64_shift_left(quotient, 1u) | I64(u32(fits), 0u);
    }
    return vec4(quotient, rest);
}

fn u64_divide(a: I64, b: I64) -> I64 {
    return u64_long_division(a, b).xy;
}

fn u64_remainder(a: I64, b: I64) -> I64 {
    return u64_long_division(a, b).zw;
}

// These two truncate, as C does.
fn i64_divide(a: I64, b: I64) -> I64 {
    return i64_negate_if(u64_divide(i64_abs(a), i64_abs(b)), i64_is_negative(a ^ b));
}

fn i64_remainder(a: I64, b: I64) -> I64 {
    return i64_negate_if(u64_remainder(i64_abs(a), i64_abs(b)), i64_is_negative(a));
}
