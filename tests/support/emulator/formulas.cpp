/* The formulas by id. They take long to compile, so the builds that bind a form share them. */
#include "formula_ids.h"
#include "bound_form.h"

Formula bound_formulas[PK_FORMULA_COUNT];

#define FORMULA1(name, ...) bound_formulas[PK_FORMULA_##name] = formula_##name;
#define FORMULA2 FORMULA1
#define FORMULA3 FORMULA1
#define FORMULA4 FORMULA1

__attribute__((constructor)) static void list_formulas() {
#if INTEGERS
#include "integer_formulas.h"
#else
#include "formulas.h"
#endif
}
