/* A chain is a run of cheap steps, each of which is the only reader of the one before. Such a step
 * would spend its time on loads and stores, so a chain passes its values on in vector registers. */
#ifndef PK_MAP_CHAIN_H
#define PK_MAP_CHAIN_H

#include "steps.h"
#include "cpu/vec.h"

/* What a step does to the value that is passed to it, with its other argument. */
typedef enum {
    PK_NO_LINK,
    PK_LINK_ADD,
    PK_LINK_SUBTRACT,
    PK_LINK_SUBTRACT_FROM,
    PK_LINK_MULTIPLY,
    PK_LINK_RELU,
    PK_LINK_RELU_GRAD
} pk_link_kind;

typedef struct {
    pk_link_kind kind;
    int other; /* a register */
} pk_link;

/* A step of a float program, as a link that is passed register `passed`. */
static inline pk_link pk_link_of(const pk_step *step, int passed) {
    const bool first = step->args[0] == passed;
    if (step->formula == PK_FORMULA_relu)
        return (pk_link){first ? PK_LINK_RELU : PK_NO_LINK, passed};
    pk_link link = {PK_NO_LINK, step->args[first]};
    if (step->args[!first] != passed || link.other == passed) return link;
    switch (step->formula) {
    case PK_FORMULA_add: link.kind = PK_LINK_ADD; break;
    case PK_FORMULA_subtract: link.kind = first ? PK_LINK_SUBTRACT : PK_LINK_SUBTRACT_FROM; break;
    case PK_FORMULA_multiply: link.kind = PK_LINK_MULTIPLY; break;
    case PK_FORMULA_relu_grad: link.kind = first ? PK_LINK_RELU_GRAD : PK_NO_LINK; break;
    }
    return link;
}

/* Each link has the bits of its formula in formulas.h. */
PK_INLINE vec vec_link(pk_link_kind kind, vec passed, vec other) {
    const vec zero = vec_splat(0);
    switch (kind) {
    case PK_LINK_ADD: return passed + other;
    case PK_LINK_SUBTRACT: return passed - other;
    case PK_LINK_SUBTRACT_FROM: return other - passed;
    case PK_LINK_MULTIPLY: return passed * other;
    case PK_LINK_RELU: return vec_select(zero > passed, zero, passed);
    default: return vec_select((other > zero) | (passed != passed), passed, other);
    }
}

/* Passes `source` through the links. The result may be the same memory as any register. */
#define run_chain PK_SYMBOL(run_chain)
void run_chain(const pk_register *result, const pk_register *source, const pk_register *registers,
               const pk_link *links, int length, int64_t rows, int64_t chunks);

#endif
