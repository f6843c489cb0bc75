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

/* The first `lanes` lanes, and zero in the rest, whose memory is not touched. On x86 one shuffle
 * puts each element in the upper half of its lane. */
PK_INLINE vec vec_load_bfloat16(const pk_bfloat16 *from, int lanes) {
#if VEC_AVX512 && defined(__AVX512BW__)
    const __m256i halves = lanes == LANES ? _mm256_loadu_si256((const __m256i *)from)
                                          : _mm256_maskz_loadu_epi16((1u << lanes) - 1, from);
    const vec_words places = (vec_words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}
                             << 16;
    return (vec)_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, (__m512i)places,
                                               _mm512_castsi256_si512(halves));
#elif VEC_AVX2
    const __m128i halves =
        lanes == LANES ? _mm_loadu_si128((const __m128i *)from)
                       : _mm_maskload_epi32((const int *)from,
                                            _mm256_castsi256_si128((__m256i)vec_first(lanes / 2)));
    const vec_words places = (vec_words){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000u + 0x01008080u;
    const vec v = (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(halves), (__m256i)places);
    if (lanes % 2 == 0) return v;
    return vec_select(vec_first(lanes) & ~vec_first(lanes - 1),
                      (vec)((vec_words){0} + ((uint32_t)from[lanes - 1] << 16)), v);
#else
    vec_halves halves = {0};
    if (lanes == LANES)
        memcpy(&halves, from, sizeof halves);
    else
        UNROLLED for (int i = 0; i < LANES; i++) halves[i] = i < lanes ? from[i] : 0;
    return (vec)(__builtin_convertvector(halves, vec_words) << 16);
#endif
}

/* pk_carry_to_bfloat16 of each lane. */
PK_INLINE vec_words vec_carry_to_bfloat16(vec v) {
#if VEC_AVX512
    const __m512i sign = _mm512_set1_epi32(INT32_MIN), quiet = _mm512_set1_epi32(0x7fc00000);
    const __mmask16 is_nan = _mm512_cmp_ps_mask(v, v, _CMP_UNORD_Q);
    const __m512i bits =
        _mm512_mask_ternarylogic_epi32((__m512i)v, is_nan, sign, quiet, 0xea); /* a & b | c */
    const __mmask16 is_odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
    return (vec_words)_mm512_mask_add_epi32((__m512i)((vec_words)bits + 0x7fffu), is_odd, bits,
                                            _mm512_set1_epi32(0x8000));
#else
    const vec_words bits = (vec_words)v, carried = bits + 0x7fffu + (bits >> 16 & 1);
    return (vec_words)vec_select(v != v, (vec)((bits & 0x80000000u) | 0x7fc00000u), (vec)carried);
#endif
}

PK_INLINE void vec_store_bfloat16(pk_bfloat16 *to, vec v, int lanes) {
    const vec_words words = vec_carry_to_bfloat16(v);
#if VEC_AVX512 && defined(__AVX512BW__)
    const vec_words odd = (vec_words){0, 1, 2, 3, 4, 5, 6, 7} * 0x40004u + 0x30001u;
    const __m256i halves =
        _mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)odd, (__m512i)words));
    if (lanes == LANES)
        memcpy(to, &halves, sizeof halves);
    else
        _mm256_mask_storeu_epi16(to, (1u << lanes) - 1, halves);
#else
#if VEC_AVX2
    const __m256i packed =
        _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi64x(0x0f0e0b0a07060302));
    const __m128i halves = _mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, 0x08));
#else
    const vec_halves halves = __builtin_convertvector(words >> 16, vec_halves);
#endif
    const char *from = (const char *)&halves;
    UNROLLED for (int run = LANES; run > 0; run >>= 1) {
        if (!(lanes & run)) continue;
        memcpy(to, from, run * sizeof *to);
        to += run, from += run * sizeof *to;
    }
#endif
}
#endif

/* pk_get, pk_set and pk_as_stored for `lanes` elements from number i on. */
PK_INLINE vec vec_get(pk_floats x, int64_t i, int lanes) {
#if PK_REAL_BITS == 32
    if (pk_is_narrow(x)) return vec_load_bfloat16((const pk_bfloat16 *)x.data + i, lanes);
#endif
    return vec_load_n((const real *)x.data + i, lanes);
}

PK_INLINE void vec_set(pk_floats x, int64_t i, vec v, int lanes) {
#if PK_REAL_BITS == 32
    if (pk_is_narrow(x)) {
        vec_store_bfloat16((pk_bfloat16 *)x.data + i, v, lanes);
        return;
    }
#endif
    vec_store_n((real *)x.data + i, v, lanes);
}

PK_INLINE vec vec_as_stored(pk_floats x, vec v) {
#if PK_REAL_BITS == 32
    if (pk_is_narrow(x)) return (vec)(vec_carry_to_bfloat16(v) & 0xffff0000u);
#endif
    (void)x;
    return v;
}

/* Copies n contiguous elements, and widens or rounds them. The two do not overlap. */
PK_INLINE void copy_floats(pk_floats to, pk_floats from, int64_t n) {
    int64_t at = 0;
    for (; at + LANES <= n; at += LANES) vec_set(to, at, vec_get(from, at, LANES), LANES);
    const int lanes = (int)(n - at) & (LANES - 1);
    if (lanes) vec_set(to, at, vec_get(from, at, lanes), lanes);
}

#endif
