/* Every elementary function, for `real`. They are scalar code with selects in place of branches, so
 * a loop over one vectorises, and an element's bits depend on nothing but its own value.
 *
 * In float64 the trigonometric functions, their inverses, power, cbrt, hypot and remainder come
 * from the platform's maths library. All the others, and all in float32, are our own. */
#ifndef PK_ELEMENTARY_H
#define PK_ELEMENTARY_H

#include "exponential.h"
#include "logarithm.h"
#include "gaussian.h"
#include "power.h"
#include "trigonometric.h"

#endif
