/* The bytes that some calls read and write, to tell whether another may run beside them. */
#ifndef PK_FOOTPRINT_H
#define PK_FOOTPRINT_H

#include "kernels.h"

enum { PK_MAX_SPANS = 128 }; /* a bound, so that a search through many calls stays linear */

typedef struct {
    uintptr_t start, end;
    bool written;
} pk_span;

typedef struct {
    pk_span spans[PK_MAX_SPANS];
    int count;
} pk_footprint;

/* Adds a call's operands and scratch. Returns false, and adds nothing, if it writes a byte that an
 * earlier call uses, or reads one that an earlier call writes, or if there is no room for it. A
 * strided tensor counts as all bytes from its lowest to its highest. */
bool pk_footprint_add(pk_footprint *footprint, const pk_call *call, size_t scratch_bytes);

#endif
