/* Vector loads and stores of the operands of shared/floats.h, which may be narrow. */
#ifndef PK_VEC_FLOATS_H
#define PK_VEC_FLOATS_H

#include "vec.h"

static inline pk_floats floats_of(const pk_tensor *t) {
    return (pk_floats){t->data, t->dtype};
}

static inline pk_floats reals_at(const real *data) {
    return (pk_floats){(void *)data, PK_REAL};
}

#if PK_REAL_BITS == 32
typedef uint32_t vec_words __attribute__((vector_size(VEC_BYTES)));
typedef pk_bfloat16 vec_halves __attribute__((vector_size(VEC_BYTES / 2)));

/* The first `lanes` lanes, and zero in the rest, whose memory is not touched. */
VEC_INLINE vec vec_load_bfloat16(const pk_bfloat16 *from, int lanes) {
#if VEC_AVX512 && defined(__AVX512BW__)
    const __m256i halves = lanes == LANES ? _mm256_loadu_si256((const __m256i *)from)
                                          : _mm256_maskz_loadu_epi16((1u << lanes) - 1, from);
    return (vec)((vec_words)_mm512_cvtepu16_epi32(halves) << 16);
#else
    vec_halves halves = {0};
    memcpy(&halves, from, lanes * sizeof *from);
#if VEC_AVX2
    return (vec)((vec_words)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
    return (vec)(__builtin_convertvector(halves, vec_words) << 16);
#endif
#endif
}

/* pk_carry_to_bfloat16 of each lane. */
VEC_INLINE vec_words vec_carry_to_bfloat16(vec v) {
    const vec_words bits = (vec_words)v, carried = bits + 0x7fffu + (bits >> 16 & 1);
    return (vec_words)vec_select(v != v, (vec)((bits & 0x80000000u) | 0x7fc00000u), (vec)carried);
}

VEC_INLINE void vec_store_bfloat16(pk_bfloat16 *to, vec v, int lanes) {
    const vec_halves halves = __builtin_convertvector(vec_carry_to_bfloat16(v) >> 16, vec_halves);
#if VEC_AVX512 && defined(__AVX512BW__)
    if (lanes < LANES) {
        _mm256_mask_storeu_epi16(to, (1u << lanes) - 1, (__m256i)halves);
        return;
    }
#endif
    memcpy(to, &halves, lanes * sizeof *to);
}
#endif

/* pk_get, pk_set and pk_as_stored for `lanes` elements from number i on. */
VEC_INLINE vec vec_get(pk_floats x, int64_t i, int lanes) {
#if PK_REAL_BITS == 32
    if (pk_is_narrow(x)) return vec_load_bfloat16((const pk_bfloat16 *)x.data + i, lanes);
#endif
    return vec_load_n((const real *)x.data + i, lanes);
}

VEC_INLINE void vec_set(pk_floats x, int64_t i, vec v, int lanes) {
#if PK_REAL_BITS == 32
    if (pk_is_narrow(x)) {
        vec_store_bfloat16((pk_bfloat16 *)x.data + i, v, lanes);
        return;
    }
#endif
    vec_store_n((real *)x.data + i, v, lanes);
}

VEC_INLINE vec vec_as_stored(pk_floats x, vec v) {
#if PK_REAL_BITS == 32
    if (pk_is_narrow(x)) return (vec)(vec_carry_to_bfloat16(v) & 0xffff0000u);
#endif
    (void)x;
    return v;
}

/* Copies n contiguous elements, and widens or rounds them. The two do not overlap. */
VEC_INLINE void copy_floats(pk_floats to, pk_floats from, int64_t n) {
    int64_t at = 0;
    for (; at + LANES <= n; at += LANES) vec_set(to, at, vec_get(from, at, LANES), LANES);
    const int lanes = (int)(n - at) & (LANES - 1);
    if (lanes) vec_set(to, at, vec_get(from, at, lanes), lanes);
}

#endif
