/* The headers in this folder compile as C for the CPU and as C++ under NVRTC, and include no system
 * header. These macros cover the differences between the two. */
#ifndef PK_COMPILER_H
#define PK_COMPILER_H

#ifdef __CUDACC__
#define PK_INLINE static __device__ __forceinline__
#define PK_UNROLL _Pragma("unroll")
#define PK_LIBM(name) name
#define PK_MEMCPY memcpy
#else
#define PK_INLINE static inline __attribute__((always_inline))
#define PK_UNROLL _Pragma("GCC unroll 32")
#define PK_LIBM(name) __builtin_##name
#define PK_MEMCPY __builtin_memcpy
#endif

/* Defines a function that reads the bits of one type as another. */
#define PK_BIT_CAST(name, to, from)                                                                \
    PK_INLINE to name(from value) {                                                                \
        to result;                                                                                 \
        PK_MEMCPY(&result, &value, sizeof result);                                                 \
        return result;                                                                             \
    }

/* Ends a GPU launch with an error. */
#ifdef __CUDACC_RTC__
#define PK_TRAP __trap
#else
#define PK_TRAP __builtin_trap
#endif

#endif
