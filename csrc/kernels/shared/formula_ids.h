/* PK_FORMULA_add and so on: the number by which a program's step names its formula. */
#ifndef PK_FORMULA_IDS_H
#define PK_FORMULA_IDS_H

#define FORMULA1(name, ...) PK_FORMULA_##name,
#define FORMULA2 FORMULA1
#define FORMULA3 FORMULA1
#define FORMULA4 FORMULA1
enum {
#include "formulas.h"
    PK_FORMULA_COUNT,
    PK_FIRST_COSTLY_FORMULA = PK_FORMULA_sqrt
};
#undef FORMULA1
#undef FORMULA2
#undef FORMULA3
#undef FORMULA4

#endif
