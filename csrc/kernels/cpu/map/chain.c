/* Runs a chain over a tile, a few vectors at a time. */
#include "chain.h"

enum {
    CHUNK_VECTORS = PK_CHUNK / LANES,
    GROUP_VECTORS = 8, /* that go through a chain together, and share the choice of each link */
    GROUP_CHUNKS = GROUP_VECTORS / CHUNK_VECTORS
};

#define EACH_VECTOR UNROLLED for (int i = 0; i < chunks * CHUNK_VECTORS; i++)

PK_INLINE real *vector_at(pk_register x, int i) {
    return (real *)(x.data + i / CHUNK_VECTORS * x.chunk_step) + i % CHUNK_VECTORS * LANES;
}

PK_INLINE pk_register from_chunk(pk_register x, int64_t row, int64_t chunk) {
    x.data += row * x.row_step + chunk * x.chunk_step;
    return x;
}

PK_INLINE void run_group(pk_register to, pk_register from, const pk_register *registers,
                         const pk_link *links, int length, int64_t row, int64_t chunk, int chunks) {
    vec v[GROUP_VECTORS];
    from = from_chunk(from, row, chunk), to = from_chunk(to, row, chunk);
    EACH_VECTOR v[i] = vec_load(vector_at(from, i));
    for (const pk_link *link = links; link < links + length; link++) {
        if (link->kind == PK_LINK_RELU) {
            EACH_VECTOR v[i] = vec_link(PK_LINK_RELU, v[i], v[i]);
            continue;
        }
        const pk_register x = from_chunk(registers[link->other], row, chunk);
#define APPLY(kind) EACH_VECTOR v[i] = vec_link(kind, v[i], vec_load(vector_at(x, i)))
        if (link->kind == PK_LINK_ADD)
            APPLY(PK_LINK_ADD);
        else if (link->kind == PK_LINK_MULTIPLY)
            APPLY(PK_LINK_MULTIPLY);
        else if (link->kind == PK_LINK_SUBTRACT)
            APPLY(PK_LINK_SUBTRACT);
        else if (link->kind == PK_LINK_SUBTRACT_FROM)
            APPLY(PK_LINK_SUBTRACT_FROM);
        else
            APPLY(PK_LINK_RELU_GRAD);
#undef APPLY
    }
    EACH_VECTOR vec_store((real *)to.data + i * LANES, v[i]);
}

void run_chain(const pk_register *result, const pk_register *source, const pk_register *registers,
               const pk_link *links, int length, int64_t rows, int64_t chunks) {
    const pk_register to = *result, from = *source;
    for (int64_t row = 0; row < rows; row++) {
        int64_t chunk = 0;
        UNROLLED for (int group = GROUP_CHUNKS; group > 0; group /= 2) {
            for (; chunk + group <= chunks; chunk += group)
                run_group(to, from, registers, links, length, row, chunk, group);
        }
    }
}
