// Float64 sums of terms that are not negative, in integer arithmetic. A workgroup aligns the
// mantissas of a chunk with that of its largest term, and adds them as 64-bit integers. So the sum
// has the range of a float64, loses under 2^-40 of itself, and does not depend on any order.

// A term is mantissa * 2^(exponent - 1075), or infinite or NaN where it has one of these exponents.
// The mantissa has at most 53 bits, so a chunk's 2^11 terms cannot overflow.
const infinite_exponent = 2047;
const nan_exponent = 2048;

var<workgroup> chunk_exponent: atomic<i32>;
var<workgroup> chunk_low: atomic<u32>;
var<workgroup> chunk_high: atomic<u32>;

fn term_of_f64(x: F64) -> F64Parts {
    let term = f64_parts(f64_abs(x));
    return F64Parts(term.exponent + i32(f64_magnitude(x) > 0x7ff00000u), term.mantissa);
}

fn square_of_f64(x: F64) -> F64Parts {
    return term_of_f64(f64_multiply(x, x));
}

// It is exact, also for a subnormal.
fn square_of_f32(x: f32) -> F64Parts {
    let size = f32_magnitude(x);
    let field = max(size >> 23u, 1u);
    let mantissa = size - ((field - 1u) << 23u);
    let exponent = select(2 * i32(field) + 770, infinite_exponent + i32(is_nan(x)), field == 255u);
    return F64Parts(exponent, i64_multiply(I64(mantissa << 5u, 0u), I64(mantissa, 0u)));
}

fn sum_chunk(group: i32, lane: i32) {
    if (lane == 0) {
        atomicStore(&chunk_exponent, 0);
        atomicStore(&chunk_low, 0u);
        atomicStore(&chunk_high, 0u);
    }
    workgroupBarrier();

    var terms: array<F64Parts, PK_SUM_CHUNK / THREADS>;
    var exponent = 0;
    for (var turn = 0; turn < PK_SUM_CHUNK / THREADS; turn++) {
        let i = group * PK_SUM_CHUNK + turn * THREADS + lane;
        if (i < args.size) { terms[turn] = TERM(load_x(i)); }
        exponent = max(exponent, terms[turn].exponent);
    }
    atomicMax(&chunk_exponent, exponent);
    workgroupBarrier();

    exponent = atomicLoad(&chunk_exponent);
    var sum = I64();
    for (var turn = 0; turn < PK_SUM_CHUNK / THREADS; turn++) {
        let places = u32(min(exponent - terms[turn].exponent, 63));
        sum = i64_add(sum, u64_shift_right(terms[turn].mantissa, places));
    }
    let carry = u32(atomicAdd(&chunk_low, sum.x) > ~sum.x);
    atomicAdd(&chunk_high, sum.y + carry);
    workgroupBarrier();

    if (lane == 0) {
        sum = I64(atomicLoad(&chunk_low), atomicLoad(&chunk_high));
        let places = u64_leading_zeros(sum);
        let finite = f64_round(exponent + 10 - i32(places), i64_shift_left(sum, places));
        let zero_or_nan = i64_is_zero(sum) || exponent == nan_exponent;
        store_out(group, f64_result(0u, finite, zero_or_nan, exponent >= infinite_exponent));
    }
}
