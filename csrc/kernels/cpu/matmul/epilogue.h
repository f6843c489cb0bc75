/* Splits an epilogue into its leading links (a bias, a residual, a ReLU), which the micro-kernel
 * applies while the sums are in registers, and the rest, which runs as an elementwise program. */
#ifndef PK_MATMUL_EPILOGUE_H
#define PK_MATMUL_EPILOGUE_H

#include "matmul.h"
#include "shared/formula_ids.h"

typedef struct {
    int n_links;
    pk_link links[MAX_LINKS];
    int first_out;   /* the outputs before this one are stored by the micro-kernel */
    pk_program rest; /* its first input is the last link's result; with no outputs, there is none */
} epilogue_split;

/* Whether a register is an output, or is read by a step from `first` on. */
static inline bool is_read(const pk_program *program, int reg, int first) {
    static const int arity[] = {
#define FORMULA1(...) 1,
#define FORMULA2(...) 2,
#define FORMULA3(...) 3,
#define FORMULA4(...) 4,
#include "shared/formulas.h"
#undef FORMULA1
#undef FORMULA2
#undef FORMULA3
#undef FORMULA4
    };
    for (int s = first; s < program->n_steps; s++)
        for (int i = 0; i < arity[program->steps[s].formula]; i++)
            if (program->steps[s].args[i] == reg) return true;
    for (int i = 0; i < program->n_outputs; i++)
        if (program->outputs[i] == reg) return true;
    return false;
}

/* A register's number once the first `dropped` steps are gone, the last of which made `sum`. */
static inline int renumbered(int reg, int sum, int dropped) {
    return reg == sum ? 0 : reg > sum ? reg - dropped : reg;
}

/* `readable` has a bit for each input that a link can read. Unless the sums are `in_scratch`, they
 * lie in the first output. */
static inline void split_epilogue(epilogue_split *e, const pk_program *program, unsigned readable,
                                  bool in_scratch) {
    static const pk_program store = {.dtype = PK_REAL, .n_inputs = 1, .n_outputs = 1};
    if (!program) program = &store;
    int n = 0, sum = 0;
    for (; n < program->n_steps && n < MAX_LINKS; n++) {
        const pk_link link = e->links[n] = pk_link_of(&program->steps[n], sum);
        if (!is_gemm_link(link.kind) || is_read(program, sum, n + 1)) break;
        if (link.kind != PK_LINK_RELU && !(readable >> link.other & 1)) break;
        sum = program->n_inputs + program->n_constants + n;
    }
    e->n_links = n;
    e->first_out = !in_scratch && program->outputs[0] == sum;
    e->rest.n_outputs = 0;
    if (e->first_out == program->n_outputs) return;
    e->rest = *program;
    e->rest.n_steps -= n, e->rest.n_outputs -= e->first_out;
    for (int s = 0; s < e->rest.n_steps; s++) {
        pk_step *step = &e->rest.steps[s];
        *step = program->steps[s + n];
        for (int i = 0; i < PK_MAX_ARITY; i++) step->args[i] = renumbered(step->args[i], sum, n);
    }
    for (int i = 0; i < e->rest.n_outputs; i++)
        e->rest.outputs[i] = renumbered(program->outputs[e->first_out + i], sum, n);
}

#endif
