/* The macros of a form, for a build that serves many forms: each reads the numbers that came with
 * the running kernel. forms.py lays those out, with a section for each macro here, in order. */
#pragma once

#include "formulas.cuh"

typedef Value (*Formula)(Value, Value, Value, Value);
extern Formula bound_formulas[]; /* by id, from formulas.cpp */

/* The numbers start with the offset of each section, and then that of the end. */
inline const int *section(int n) {
    return bound_form + bound_form[n];
}

#define ROWS_OF(n, width) for (const int *r = section(n); r < section(n + 1); r += width)

#define RANK section(0)[0]
#define INPUTS(X) ROWS_OF(1, 5) X(r[0], r[1], r[2], r[3], r[4])
#define CONSTANTS(X) ROWS_OF(2, 2) X(r[0], r[1])
#define STEPS(X) ROWS_OF(3, 6) X(bound_formulas[r[0]], r[1], r[2], r[3], r[4], r[5])
#define OUTPUTS(X) ROWS_OF(4, 4) X(r[0], r[1], r[2], r[3])
#define SPREAD section(5)[0]
#define A_FORM section(6)[0], bool(section(6)[1]), bool(section(6)[2])
#define B_FORM section(7)[0], bool(section(7)[1]), bool(section(7)[2])
#define ACCUMULATES section(8)[0]
#define WIDE_START section(9)[0]
#define RUNS_AT_ONCE section(10)[0]
#define RESIDENT section(11)[0]
