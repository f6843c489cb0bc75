/* Several consecutive elements in one load or store. */
#ifndef PK_VECTORS_CUH
#define PK_VECTORS_CUH

#include "common.cuh"

/* The widest access is 16 bytes, so a longer vector takes several. */
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
    T at[N];
};

/* A GPU faults unless the address has the vector's alignment, and so does the emulator. */
template <class T, int N> DEVICE Vector<T, N> &vector_at(const void *address) {
    return *(Vector<T, N> *)__builtin_assume_aligned(address, alignof(Vector<T, N>));
}

/* The built-in type that one access of so many bytes moves. */
template <int BYTES> struct Word;
// clang-format off
template <> struct Word<1> { typedef unsigned char Type; };
template <> struct Word<2> { typedef unsigned short Type; };
template <> struct Word<4> { typedef unsigned Type; };
template <> struct Word<8> { typedef uint2 Type; };
template <> struct Word<16> { typedef uint4 Type; };
// clang-format on

/* To global memory. NVRTC often splits a plain assignment into a store for each element, but never
 * this intrinsic, which asks for the default caching. */
template <class T, int N> DEVICE void store_vector(T *address, const Vector<T, N> &vector) {
    typename Word<alignof(Vector<T, N>)>::Type word;
    auto *to = (decltype(word) *)&vector_at<T, N>(address);
    PK_UNROLL
    for (unsigned i = 0; i < sizeof vector / sizeof word; i++) {
        memcpy(&word, (const char *)&vector + i * sizeof word, sizeof word);
        __stwb(to + i, word);
    }
}

#endif
