/* The dtype table, for C, CUDA and (through the binding) Python. */
#ifndef PK_DTYPES_H
#define PK_DTYPES_H

/* A row gives the id, NumPy's name, the C type that stores an element, whether it is a float, the
 * dtype that arithmetic on it runs in, and its promotion rank. Of two dtypes that meet in an op,
 * the one of higher rank is the result's. A float that computes in another dtype is *narrow*. */
// clang-format off
#define PK_DTYPES(DTYPE)                                       \
    DTYPE(PK_F32,  float32,  float,          1, PK_F32, 3)     \
    DTYPE(PK_F64,  float64,  double,         1, PK_F64, 4)     \
    DTYPE(PK_I64,  int64,    long long,      0, PK_I64, 1)     \
    DTYPE(PK_BOOL, bool,     unsigned char,  0, PK_I64, 0)     \
    DTYPE(PK_BF16, bfloat16, unsigned short, 1, PK_F32, 2)
// clang-format on

#define PK_DTYPE_ID(id, ...) id,
enum { PK_DTYPES(PK_DTYPE_ID) PK_DTYPE_COUNT };
#undef PK_DTYPE_ID

#endif
