/* Every elementary function, for `real`. They are scalar code with selects in place of branches, so
 * a loop over one vectorises, and an element's bits depend on nothing but its own value. They
 * use only arithmetic that IEEE 754 rounds exactly, and nothing of the platform's maths library. */
#ifndef PK_ELEMENTARY_H
#define PK_ELEMENTARY_H

#include "exponential.h"
#include "logarithm.h"
#include "gaussian.h"
#include "power.h"
#include "trigonometric.h"

#endif
