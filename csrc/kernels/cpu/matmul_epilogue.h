/* Splits an epilogue into its leading additions (a bias, a residual), which the micro-kernel does
 * while the sums are still in registers, and the rest, which runs as an elementwise program. */
#ifndef PK_MATMUL_EPILOGUE_H
#define PK_MATMUL_EPILOGUE_H

#include "matmul.h"
#include "shared/formula_ids.h"

typedef struct {
    int n_addends, addends[MAX_ADDENDS]; /* their numbers among the program's inputs */
    bool has_rest;
    pk_program rest; /* its first input is the product plus the addends */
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

/* The input that step `s` adds to register `sum`, or 0 if the micro-kernel cannot add it. */
static inline int addend_of(const pk_program *program, int s, int sum, unsigned addable) {
    const pk_step *step = &program->steps[s];
    if (step->formula != PK_FORMULA_add || (step->args[0] == sum) == (step->args[1] == sum))
        return 0;
    int other = step->args[step->args[0] == sum];
    return addable >> other & 1 && !is_read(program, sum, s + 1) ? other : 0;
}

/* A register's number once the first `dropped` steps are gone, the last of which made `sum`. */
static inline int renumbered(int reg, int sum, int dropped) {
    return reg == sum ? 0 : reg > sum ? reg - dropped : reg;
}

/* `addable` has a bit for each input that has the product's dtype and unit column stride. If the
 * product is `in_scratch`, there is always a rest, since that is what stores it. */
static inline void split_epilogue(epilogue_split *e, const pk_program *program, unsigned addable,
                                  bool in_scratch) {
    static const pk_program store = {.dtype = PK_REAL, .n_inputs = 1, .n_outputs = 1};
    e->n_addends = 0, e->has_rest = false;
    if (!program && !in_scratch) return;
    if (!program) program = &store;
    int n = 0, sum = 0;
    for (; n < program->n_steps && n < MAX_ADDENDS; n++) {
        if (!(e->addends[n] = addend_of(program, n, sum, addable))) break;
        sum = program->n_inputs + program->n_constants + n;
    }
    e->n_addends = n;
    e->has_rest =
        in_scratch || n < program->n_steps || program->n_outputs > 1 || program->outputs[0] != sum;
    if (!e->has_rest) return;
    e->rest = *program;
    e->rest.n_steps -= n;
    for (int s = 0; s < e->rest.n_steps; s++) {
        pk_step *step = &e->rest.steps[s];
        *step = program->steps[s + n];
        for (int i = 0; i < PK_MAX_ARITY; i++) step->args[i] = renumbered(step->args[i], sum, n);
    }
    for (int i = 0; i < program->n_outputs; i++)
        e->rest.outputs[i] = renumbered(program->outputs[i], sum, n);
}

#endif
