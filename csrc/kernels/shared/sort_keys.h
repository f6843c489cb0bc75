/* Sorting compares keys: unsigned integers that rise in the order that the values must take. */
#ifndef PK_SORT_KEYS_H
#define PK_SORT_KEYS_H

#include "scalar.h"

typedef struct {
    pk_bits flip, nan_key;
} pk_sort_order;

PK_INLINE pk_sort_order pk_sort_order_of(int descending, int nan_first) {
    pk_sort_order order = {descending ? ~(pk_bits)0 : 0, nan_first ? 0 : ~(pk_bits)0};
    return order;
}

/* The bits of a float rise with its magnitude. Both zeros get the same key. */
PK_INLINE pk_bits pk_float_key(pk_bits bits, pk_sort_order order) {
    const pk_bits magnitude = bits & ~PK_SIGN;
    const pk_bits key = bits & PK_SIGN ? PK_SIGN - magnitude : PK_SIGN + magnitude;
    return magnitude > pk_to_bits(PK_INF) ? order.nan_key : key ^ order.flip;
}

/* For int64, in the build whose `real` has 64 bits. */
PK_INLINE pk_bits pk_integer_key(pk_bits bits, pk_sort_order order) {
    return bits ^ PK_SIGN ^ order.flip;
}

#endif
