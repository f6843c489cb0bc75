/* One factor of a matmul, on its way from global memory through registers to shared memory. Its
 * *lines* are the rows of a or the columns of b. */
#ifndef PK_FACTOR_CUH
#define PK_FACTOR_CUH

#include "vectors.cuh"

/* A thread fetches runs of four elements, along the inner axis or else across lines. A wide factor
 * has each run side by side and aligned, and has all of a run or none. */
struct FactorForm {
    int dtype;
    bool along_inner, wide;
};

/* KC inner indices of LINES lines. A warp that transposes stores into four groups of four k at
 * once, and the padding after each gives them different banks. */
template <int LINES, int KC> struct alignas(16) FactorPanel {
    static constexpr int PADDING = 32 / sizeof(real);
    real at[KC * LINES + KC / 4 * PADDING];

    static DEVICE int offset(unsigned k, int line) { return k * LINES + k / 4 * PADDING + line; }
};

template <int LINES, int KC, int BLOCK> class Factor {
    static constexpr int RUNS = LINES * KC / 4 / BLOCK;
    static_assert(KC % 16 == 0 && RUNS * BLOCK * 4 == LINES * KC, "threads share a panel");

    const FactorForm form;
    const Index line_stride, inner_stride;
    const int lines_left; /* from this thread's first line on */
    const real scale;     /* multiplies each element */
    pk_floats next;

    /* As they were loaded. To widen them at once would be to wait for the loads. */
    Vector<pk_bits, 4> staged[RUNS] = {};

    /* Where a run of the panel starts. All sizes are powers of two, so the start of run
     * `thread + n * BLOCK` is the sum of those of `thread` and of `n * BLOCK`. */
    DEVICE int line_of(unsigned run) const {
        return form.along_inner ? run / 4 % LINES : run * 4 % LINES;
    }
    DEVICE int k_of(unsigned run) const {
        return form.along_inner ? run % 4 * 4 + run / 4 / LINES * 16 : run * 4 / LINES;
    }
    DEVICE pk_floats moved(pk_floats from, int lines, int ks) const {
        return pk_floats_from(from, lines * line_stride + ks * inner_stride);
    }

    DEVICE void fetch_wide(Vector<pk_bits, 4> &to, pk_floats from) const {
        if (pk_is_narrow(from)) {
            const Vector<unsigned, 2> pairs = vector_at<unsigned, 2>(from.data);
            to.at[0] = pairs.at[0];
            to.at[1] = pairs.at[1];
        } else {
            to = vector_at<pk_bits, 4>(from.data);
        }
    }

    DEVICE real widened(const Vector<pk_bits, 4> &run, int j) const {
        if (!pk_is_narrow(next)) return pk_from_bits(run.at[j]);
        return pk_from_bfloat16(form.wide ? run.at[j / 2] >> j % 2 * 16 : run.at[j]);
    }

  public:
    /* The tile's first line starts at element `start` of `data`, and `lines` are left from it. */
    DEVICE Factor(FactorForm form, void *data, Index start, Index lines, Index between_lines,
                  Index between_ks, real scale = 1)
        : form(form), line_stride(form.wide && !form.along_inner ? 1 : between_lines),
          inner_stride(form.wide && form.along_inner ? 1 : between_ks),
          lines_left(imin(lines, LINES) - line_of(threadIdx.x)), scale(scale),
          next(moved(pk_floats_from({data, form.dtype}, start), line_of(threadIdx.x),
                     k_of(threadIdx.x))) {}

    /* Starts to load the next `depth` inner indices. What lies outside them, or past the last line,
     * is left as it was, since no result that is stored depends on it. */
    DEVICE void fetch(int depth) {
        const auto exists = [&](int line, int k) {
            return line < lines_left && (depth == KC || k_of(threadIdx.x) + k < depth);
        };
        PK_UNROLL
        for (int n = 0; n < RUNS; n++) {
            int line = line_of(n * BLOCK), k = k_of(n * BLOCK);
            if (!exists(line, k)) continue;
            if (form.wide) {
                fetch_wide(staged[n], moved(next, line, k));
                continue;
            }
            PK_UNROLL
            for (int j = 0; j < 4; j++, (form.along_inner ? k : line)++) {
                const pk_floats from = moved(next, line, k);
                if (exists(line, k))
                    staged[n].at[j] =
                        pk_is_narrow(from) ? *(pk_bfloat16 *)from.data : *(pk_bits *)from.data;
            }
        }
        next = moved(next, 0, depth);
    }

    DEVICE void store(FactorPanel<LINES, KC> &panel) const {
        real *first = panel.at + panel.offset(k_of(threadIdx.x), line_of(threadIdx.x));
        PK_UNROLL
        for (int n = 0; n < RUNS; n++) {
            real *to = first + panel.offset(k_of(n * BLOCK), line_of(n * BLOCK));
            Vector<real, 4> values;
            PK_UNROLL
            for (int j = 0; j < 4; j++) values.at[j] = widened(staged[n], j) * scale;
            if (form.along_inner) {
                PK_UNROLL
                for (int j = 0; j < 4; j++) to[j * LINES] = values.at[j];
            } else {
                vector_at<real, 4>(to) = values;
            }
        }
    }
};

#endif
