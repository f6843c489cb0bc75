/* What attention's kernels share.
 *
 * A query's sums run over its keys one by one, in order, and its maximum is found before them
 * rather than online. So its bits do not depend on padding, packing or chunking. To compute each
 * product only once under that rule, the scores lie in scratch between three grids:
 *
 *     dots      scores = q k^T                    and in backward, dweights = g v^T
 *     softmax   scores become weights             or weights and dscores
 *     sums      out = weights v                   or dq, dk and dv
 *
 * The host bounds the scratch by running these over one slice of the queries after another. Every
 * rounding, and what stats holds, is as in the CPU's kernels, in cpu/attention/. */
#ifndef PK_ATTENTION_CUH
#define PK_ATTENTION_CUH

#include "dropout.h"
#include "reductions.cuh"
#include "vectors.cuh"

/* Adjacent elements, which a thread moves with one instruction. Rows of scores are whole tiles, so
 * their quads are aligned, and never pass a row's end. */
constexpr int QUAD = 4;
typedef Vector<real, QUAD> Quad;

/* (batch, time, heads * dim). Each of its heads serves `group` heads of the queries. */
struct Sequence {
    pk_floats data;
    Index batch_stride, time_stride, head_stride, dim, group;
    Index wide;   /* whether a head's columns come in aligned quads */
    double scale; /* multiplies each element that is read or written */
};

/* (batch, heads, queries, keys), or no data */
template <class Data> struct Pairs {
    Data data;
    Index strides[4];
};

struct Attention {
    real *stats;
    Pairs<const unsigned char *> mask;
    Pairs<pk_floats> bias;
    const Index *key;
    Index heads, queries, keys, causal, stream;
    double p;

    DEVICE bool has_mask_or_bias() const { return mask.data || bias.data.data; }
};

/* Some queries of some heads, which are numbered across the batch. It has either whole groups of
 * heads, or a part of one group. Its scores are (heads, queries, key_tiles * tile). */
struct Slice {
    Index first_head, heads, first_query, queries;
    Index tile, query_tiles, key_tiles;
    /* (heads, query_tiles, key_tiles): whether any pair in a tile is seen. If none is, the tile's
     * scores are neither written nor read. */
    unsigned char *seen;

    DEVICE Index row_stride() const { return key_tiles * tile; }

    /* In these two, heads and queries are counted from the slice's first. */
    DEVICE Index row_offset(Index head, Index query) const {
        return (head * queries + query) * row_stride();
    }

    DEVICE unsigned char *seen_by(Index head, Index query_tile) const {
        return seen + (head * query_tiles + query_tile) * key_tiles;
    }
};

/* A row or a column of a slice's tiles. */
struct TileLine {
    const unsigned char *seen;
    Index step, tiles, tile, length;

    /* The first tile from `from` on that is seen, or that is not. A whole warp calls it. */
    DEVICE Index find(Index from, bool is_seen) const {
        for (; from < tiles; from += WARP) {
            const Index own = from + lane_id();
            const bool found = own < tiles && (seen[own * step] != 0) == is_seen;
            if (const unsigned lanes = __ballot_sync(ALL_LANES, found))
                return from + __ffs(lanes) - 1;
        }
        return tiles;
    }

    /* visit(begin, end) with the keys, or the queries, of each run of tiles that are seen. */
    template <class Visit> DEVICE void each_run(Visit visit) const {
        for (Index first = find(0, true), last; first < tiles; first = find(last, true)) {
            last = find(first, false);
            visit(first * tile, imin(last * tile, length));
        }
    }
};

/* In scratch a hidden pair is -0, and so a pair that is seen is never -0. */
DEVICE real mark(bool seen, real x) {
    return seen ? x + 0 : -PK_R(0);
}

DEVICE bool is_hidden(real weight) {
    return pk_to_bits(weight) == PK_SIGN;
}

/* One head of the queries. */
struct Head {
    const Attention &a;
    Index batch, head;
    Index row; /* of its query 0, in (batch, heads, queries) */

    DEVICE Head(const Attention &attention, Index number)
        : a(attention), batch(number), row(number * attention.queries) {
        head = pop_index(batch, a.heads);
    }

    DEVICE pk_floats at(const Sequence &s, Index time) const {
        const Index own_head = (unsigned)head / (unsigned)s.group;
        return pk_floats_from(s.data, batch * s.batch_stride + time * s.time_stride +
                                          own_head * s.head_stride);
    }

    template <class Data> DEVICE Index offset(const Pairs<Data> &pairs, Index query) const {
        const Index *s = pairs.strides;
        return batch * s[0] + head * s[1] + query * s[2];
    }

    /* The number of keys that the causal order lets a query see. It may be negative. */
    DEVICE Index keys_before(Index query) const {
        return a.keys - (a.causal ? a.queries - 1 - query : 0);
    }

    DEVICE real *stats(Index query) const { return a.stats + 2 * (row + query); }
};

/* One query's row of the mask and of the bias. */
struct Query {
    const Attention &a;
    const unsigned char *mask;
    pk_floats bias;
    Index keys;

    DEVICE Query(const Head &h, Index query)
        : a(h.a), mask(a.mask.data + h.offset(a.mask, query)),
          bias(pk_floats_from(a.bias.data, h.offset(a.bias, query))), keys(h.keys_before(query)) {}

    /* Whether it sees the key. If so, this adds the key's bias to `score`. */
    DEVICE bool sees(Index key, real &score) const {
        if (key >= keys || (a.mask.data && !mask[key * a.mask.strides[3]])) return false;
        if (!a.bias.data.data) return true;
        const real addend = pk_get(bias, key * a.bias.strides[3]);
        score += addend;
        return addend != -PK_INF;
    }

    DEVICE bool sees(Index key) const {
        real unused = 0;
        return sees(key, unused);
    }
};

#endif
