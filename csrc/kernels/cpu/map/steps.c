/* Expands the tables of formulas into the loops of steps.h. */
#include "steps.h"

#include "shared/formula_parts.h"
#include "shared/integer_parts.h"

#define LOAD(name, k) const ELEMENT name = ((const ELEMENT *)at[k])[lane];

/* A float64 angle of PK_FAR_ANGLE or more needs scalar code, so a chunk that has one is computed a
 * lane at a time. Its other lanes get the same bits as they would in a vector. */
#define TAKES_ANGLE(id) (PK_REAL_BITS == 64 && id >= PK_FORMULA_sin && id <= PK_FORMULA_tan)
#undef PK_MAY_BE_FAR
#define PK_MAY_BE_FAR may_be_far

/* SSE2 cannot compare 64-bit integers, so this adds a number that carries into the sign bit. */
PK_INLINE bool any_far(const real *angles) {
    pk_bits carries = 0;
    for (int lane = 0; lane < PK_CHUNK; lane++)
        carries |= pk_to_bits(pk_abs(angles[lane])) + (PK_SIGN - pk_to_bits(PK_FAR_ANGLE));
    return carries & PK_SIGN;
}

#define EVALUATE(far, loads, expression)                                                           \
    for (int lane = 0; lane < PK_CHUNK; lane++) {                                                  \
        enum { may_be_far = far };                                                                 \
        loads out[lane] = (ELEMENT)(expression);                                                   \
    }

#define STEP_LOOP(name, arity, takes_angle, loads, expression)                                     \
    static void name(const pk_register *result, const pk_register *registers, const int *args,     \
                     int64_t rows, int64_t chunks) {                                               \
        pk_register to = *result, from[arity];                                                     \
        for (int k = 0; k < arity; k++) from[k] = registers[args[k]];                              \
        for (int64_t row = 0; row < rows; row++) {                                                 \
            const char *at[arity];                                                                 \
            for (int k = 0; k < arity; k++) at[k] = from[k].data + row * from[k].row_step;         \
            ELEMENT *out = (ELEMENT *)(to.data + row * to.row_step);                               \
            for (int64_t chunk = 0; chunk < chunks; chunk++, out += PK_CHUNK) {                    \
                if (takes_angle && any_far((const real *)at[arity - 1])) {                         \
                    EVALUATE(1, loads, expression)                                                 \
                } else {                                                                           \
                    VECTORISED EVALUATE(0, loads, expression)                                      \
                }                                                                                  \
                for (int k = 0; k < arity; k++) at[k] += from[k].chunk_step;                       \
            }                                                                                      \
        }                                                                                          \
    }

/* Each list is read several times, with another meaning for FORMULA. */
#define FORMULA1(name, a, e) FORMULA(name, 1, LOAD(a, 0), e)
#define FORMULA2(name, a, b, e) FORMULA(name, 2, LOAD(a, 0) LOAD(b, 1), e)
#define FORMULA3(name, a, b, c, e) FORMULA(name, 3, LOAD(a, 0) LOAD(b, 1) LOAD(c, 2), e)
#define FORMULA4(name, a, b, c, d, e)                                                              \
    FORMULA(name, 4, LOAD(a, 0) LOAD(b, 1) LOAD(c, 2) LOAD(d, 3), e)

#define ELEMENT real
#define FORMULA(name, arity, loads, e)                                                             \
    STEP_LOOP(float_##name, arity, TAKES_ANGLE(PK_FORMULA_##name), loads, e)
#include "shared/formulas.h"
#undef FORMULA
#undef ELEMENT

const pk_instruction PK_SYMBOL(float_steps)[] = {
#define FORMULA(name, arity, loads, e) {float_##name, arity},
#include "shared/formulas.h"
#undef FORMULA
};

#if PK_ONCE_PER_ISA
#define ELEMENT int64_t
#define FORMULA(name, arity, loads, e) STEP_LOOP(integer_##name, arity, 0, loads, e)
#include "shared/integer_formulas.h"
#undef FORMULA

const pk_instruction PK_SYMBOL(integer_steps)[PK_FORMULA_COUNT] = {
#define FORMULA(name, arity, loads, e) [PK_FORMULA_##name] = {integer_##name, arity},
#include "shared/integer_formulas.h"
#undef FORMULA
};
#endif
