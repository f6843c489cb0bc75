/* Each formula as a function: formula_add and so on. They are those of int64 if the includer
 * defines INTEGERS as 1. All take four values, and ignore those that they do not need. */
#ifndef PK_FORMULAS_CUH
#define PK_FORMULAS_CUH

#include "common.cuh"
#include "formula_parts.h"
#include "integer_parts.h"

#define FORMULA1(name, a, expression) FORMULA4(name, a, , , , expression)
#define FORMULA2(name, a, b, expression) FORMULA4(name, a, b, , , expression)
#define FORMULA3(name, a, b, c, expression) FORMULA4(name, a, b, c, , expression)
#define FORMULA4(name, a, b, c, d, expression)                                                     \
    DEVICE Value formula_##name(Value a, Value b, Value c, Value d) {                              \
        return (Value)(expression);                                                                \
    }

#if INTEGERS
typedef Index Value;
#include "integer_formulas.h"
#else
typedef real Value;
#include "formulas.h"
#endif

#undef FORMULA1
#undef FORMULA2
#undef FORMULA3
#undef FORMULA4

#endif
