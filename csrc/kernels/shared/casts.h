/* How each dtype of dtypes.h is read and written, for the C and the CUDA kernels. Every cast
 * between two dtypes is one's DECODE followed by the other's ENCODE. A dtype that lacks one of its
 * three lines here does not compile. */
#ifndef PK_CASTS_H
#define PK_CASTS_H

#include "bfloat16.h"
#include "compiler.h"
#include "dtypes.h"

/* Truncates. NaN gives zero, and a value that is out of range gives the nearest int64. */
PK_INLINE long long pk_to_integer(double x) {
    const long long max = 0x7fffffffffffffff;
    return x != x ? 0 : x >= 0x1p63 ? max : x < -0x1p63 ? -max - 1 : (long long)x;
}

/* From a stored element to its value. */
#define PK_F32_DECODE(stored) (stored)
#define PK_F64_DECODE(stored) (stored)
#define PK_I64_DECODE(stored) (stored)
#define PK_BOOL_DECODE(stored) ((stored) != 0)
#define PK_BF16_DECODE(stored) pk_from_bfloat16(stored)

/* From a float, a double or an integer to a stored element, with one rounding. */
#define PK_F32_ENCODE(value, is_float) ((float)(value))
#define PK_F64_ENCODE(value, is_float) ((double)(value))
#define PK_I64_ENCODE(value, is_float) ((is_float) ? pk_to_integer(value) : (long long)(value))
#define PK_BOOL_ENCODE(value, is_float) ((value) != 0)
#define PK_BF16_ENCODE(value, is_float)                                                            \
    pk_to_bfloat16(sizeof(value) < 8 ? (float)(value)                                              \
                   : (is_float)      ? pk_double_to_odd((double)(value))                           \
                                     : pk_integer_to_odd((long long)(value)))

/* pk_write_PK_F32 and so on store the decoded value of each dtype as to[i] of any dtype. */
#define PK_WRITE_CASE(id, name, storage, ...)                                                      \
    case id: ((storage *)to)[i] = id##_ENCODE(value, is_float); break;
#define PK_DEFINE_WRITE(from_dtype, type, type_is_float)                                           \
    PK_INLINE void pk_write_##from_dtype(int dtype, void *to, long long i, type value) {           \
        const int is_float = type_is_float;                                                        \
        switch (dtype) { PK_DTYPES(PK_WRITE_CASE) }                                                \
    }
PK_DEFINE_WRITE(PK_F32, float, 1)
PK_DEFINE_WRITE(PK_F64, double, 1)
PK_DEFINE_WRITE(PK_BF16, float, 1)
PK_DEFINE_WRITE(PK_I64, long long, 0)
PK_DEFINE_WRITE(PK_BOOL, int, 0) /* as a long long, its cast to a float would not vectorise */
#undef PK_DEFINE_WRITE
#undef PK_WRITE_CASE

/* to[i] = from[j]. Where both dtypes are constants, it compiles to that one conversion. */
PK_INLINE void pk_cast(int to_dtype, void *to, long long i, int from_dtype, const void *from,
                       long long j) {
#define PK_READ_CASE(id, name, storage, ...)                                                       \
    case id: pk_write_##id(to_dtype, to, i, id##_DECODE(((const storage *)from)[j])); break;
    switch (from_dtype) { PK_DTYPES(PK_READ_CASE) }
#undef PK_READ_CASE
}

#endif
