/* A kernel whose operands may be narrow compiles its loops once for each of the cases below. The
 * usual two then test no dtype, and the third serves every mix. */
#ifndef PK_STORAGE_H
#define PK_STORAGE_H

#include "vec_floats.h"

typedef enum { ALL_REAL, ALL_NARROW, MIXED } storage;

static inline storage storage_among(const pk_tensor *const *operands, int count) {
    bool any_real = false, any_narrow = false;
    for (int i = 0; i < count; i++)
        if (operands[i]->data)
            *(pk_is_narrow(floats_of(operands[i])) ? &any_narrow : &any_real) = true;
    return !any_narrow ? ALL_REAL : any_real ? MIXED : ALL_NARROW;
}

/* The storage of some tensors. Those that were left out do not count. */
#define STORAGE_OF(...)                                                                            \
    storage_among((const pk_tensor *[]){__VA_ARGS__},                                              \
                  sizeof((const pk_tensor *[]){__VA_ARGS__}) / sizeof(pk_tensor *))

/* Calls an inline function, whose first argument is then a constant. */
#define WITH_STORAGE(which, function, ...)                                                         \
    (PK_REAL_BITS != 32 || (which) == ALL_REAL ? function(ALL_REAL, __VA_ARGS__)                   \
     : (which) == ALL_NARROW                   ? function(ALL_NARROW, __VA_ARGS__)                 \
                                               : function(MIXED, __VA_ARGS__))

/* One of the tensors whose storage is `stored`. */
PK_INLINE pk_floats operand(storage stored, const pk_tensor *t) {
    return (pk_floats){t->data, stored == ALL_REAL     ? PK_REAL
                                : stored == ALL_NARROW ? PK_BF16
                                                       : t->dtype};
}

/* Its elements from number `first` on. */
PK_INLINE pk_floats elements_of(storage stored, const pk_tensor *t, int64_t first) {
    return pk_floats_from(operand(stored, t), first);
}

#endif
