#include "map_chain.h"

#include "vec.h"

enum {
    CHUNK_VECTORS = PK_CHUNK / LANES,
    GROUP_VECTORS = 8, /* that go through a chain together, and share the choice of each link */
    GROUP_CHUNKS = GROUP_VECTORS / CHUNK_VECTORS
};

#define EACH_VECTOR UNROLLED for (int i = 0; i < chunks * CHUNK_VECTORS; i++)

VEC_INLINE real *vector_at(pk_register x, int i) {
    return (real *)(x.data + i / CHUNK_VECTORS * x.chunk_step) + i % CHUNK_VECTORS * LANES;
}

VEC_INLINE pk_register from_chunk(pk_register x, int64_t row, int64_t chunk) {
    x.data += row * x.row_step + chunk * x.chunk_step;
    return x;
}

/* Each link has the bits of its formula in formulas.h. */
VEC_INLINE void run_group(pk_register to, pk_register from, const pk_register *registers,
                          const pk_link *links, int length, int64_t row, int64_t chunk,
                          int chunks) {
    const vec zero = vec_splat(0);
    vec v[GROUP_VECTORS];
    from = from_chunk(from, row, chunk), to = from_chunk(to, row, chunk);
    EACH_VECTOR v[i] = vec_load(vector_at(from, i));
    for (const pk_link *link = links; link < links + length; link++) {
        if (link->kind == PK_LINK_RELU) {
            EACH_VECTOR v[i] = vec_select(zero > v[i], zero, v[i]);
            continue;
        }
        const pk_register x = from_chunk(registers[link->other], row, chunk);
#define OTHER vec_load(vector_at(x, i))
        if (link->kind == PK_LINK_ADD)
            EACH_VECTOR v[i] += OTHER;
        else if (link->kind == PK_LINK_MULTIPLY)
            EACH_VECTOR v[i] *= OTHER;
        else if (link->kind == PK_LINK_SUBTRACT)
            EACH_VECTOR v[i] -= OTHER;
        else if (link->kind == PK_LINK_SUBTRACT_FROM)
            EACH_VECTOR v[i] = OTHER - v[i];
        else
            EACH_VECTOR v[i] = vec_select((OTHER > zero) | (v[i] != v[i]), v[i], OTHER);
#undef OTHER
    }
    EACH_VECTOR vec_store((real *)to.data + i * LANES, v[i]);
}

void PK_SYMBOL(run_chain)(const pk_register *result, const pk_register *source,
                          const pk_register *registers, const pk_link *links, int length,
                          int64_t rows, int64_t chunks) {
    const pk_register to = *result, from = *source;
    for (int64_t row = 0; row < rows; row++) {
        int64_t chunk = 0;
        UNROLLED for (int group = GROUP_CHUNKS; group > 0; group /= 2) {
            for (; chunk + group <= chunks; chunk += group)
                run_group(to, from, registers, links, length, row, chunk, group);
        }
    }
}
