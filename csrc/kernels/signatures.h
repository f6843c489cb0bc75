/* The kernel table as data, and the check of a call against it. */
#ifndef PK_SIGNATURES_H
#define PK_SIGNATURES_H

#include "kernels.h"

typedef enum { PK_GROUP_out, PK_GROUP_in, PK_GROUP_param, PK_GROUP_COUNT } pk_group;
typedef enum { PK_TENSOR, PK_INT, PK_FLOAT, PK_FLAG, PK_MODE, PK_PROGRAM } pk_argument_type;

/* A tensor's marks. The bits below these are the dtypes that it may have: 1 << id for each. */
enum {
    PK_DTYPE_BITS = (1 << PK_DTYPE_COUNT) - 1,
    PK_SHARED_DTYPE = 1 << 16, /* its dtype is T, the one that selects the kernel's build */
    PK_OPTIONAL = 1 << 17,
    PK_IN_PLACE = 1 << 18,
    PK_ADDEND = 1 << 19,
    PK_NARROW = 1 << 20
};

typedef struct {
    const char *name;
    const char *const *values;
    int count;
} pk_mode;

typedef struct {
    const char *name;
    pk_group group;
    pk_argument_type type;
    bool repeated;
    unsigned marks;
    const pk_mode *mode;
} pk_argument;

typedef struct {
    const char *name;
    bool cpu_only;
    unsigned dtypes; /* what T may be: 1 << id for each */
    const pk_argument *arguments;
    int n_arguments;

    /* The traits, by which the compiler knows a kernel. */
    bool primitive;       /* definitions of ops are written in it, so every engine has it */
    bool elementwise;     /* it only runs its program, and any output may alias any input */
    bool takes_epilogue;  /* it may run a program on its result, with its repeated inputs */
    bool cheap_to_repeat; /* running it again costs about one pass over memory */
    bool updates;         /* it also reads its outputs */
    bool separable;       /* no repeat of its arguments depends on another, so it may be split */
    bool strided_rows;    /* its outputs need unit stride only in their last axis */
    bool by_rows;         /* it treats each index of its operands' first axis alone */
    const char *checks;   /* what it calls an index that it may report as out of range */

    /* For a matrix product, the kernel that adds a later range of the summed axis to its result. */
    const char *continued_by;
} pk_signature;

/* NULL past the end of the table. */
const pk_signature *pk_signature_of(int id);
const pk_mode *pk_mode_at(int index);

/* Where a call's items of one group stand in a signature. */
typedef struct {
    const pk_argument *arguments; /* the group's first */
    int before, repeated, after;  /* its arguments before, in and after the run that repeats */
    int repeats;
} pk_layout;

/* Fills in a layout for each group, or returns false if the call's counts fit none. It reads only
 * the counts, so a binding can use the result to read each param as its type. */
bool pk_lay_out(const pk_signature *kernel, const pk_call *call, pk_layout *layouts,
                pk_error *error);

static inline const pk_argument *pk_argument_at(const pk_layout *layout, int position) {
    int past = position - layout->before, in_run = layout->repeats * layout->repeated;
    if (past < 0) return &layout->arguments[position];
    int step = past < in_run ? past % layout->repeated : layout->repeated + past - in_run;
    return &layout->arguments[layout->before + step];
}

/* Writes "KERNEL: input NAME " and then the formatted text. Returns false. */
__attribute__((format(printf, 5, 6))) bool pk_refuse(pk_error *error, const pk_signature *kernel,
                                                     const pk_layout *layout, int position,
                                                     const char *format, ...);

/* Checks which tensors are there, their dtypes, and the values of flags, modes and programs. Shapes
 * are the caller's to get right. Returns T, or -1. */
int pk_check(const pk_signature *kernel, const pk_call *call, const pk_layout *layouts,
             pk_error *error);

#endif
