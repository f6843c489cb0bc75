/* Turns the tables of kernels and modes into data. */
#include "signatures.h"

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

#define MODE_DATA(name, values)                                                                    \
    static const char *const name##_values[] = {values};                                           \
    static const pk_mode name = {#name, name##_values, COUNT(name##_values)};
#define MODE_ADDRESS(name, values) &name,
#define VALUE_NAME(prefix, name) #name,
PK_MODES(MODE_DATA, VALUE_NAME)
static const pk_mode *const modes[] = {PK_MODES(MODE_ADDRESS, VALUE_NAME)};

/* The words of the table for a tensor's dtype and marks, and for a kernel's dtypes and engines. */
#define FLOAT_BIT(id, name, storage, is_float, ...) | is_float << id
enum {
    T = PK_SHARED_DTYPE,
    FLOAT64 = 1 << PK_F64,
    INT64 = 1 << PK_I64,
    BOOLEAN = 1 << PK_BOOL,
    ANY_FLOAT = 0 PK_DTYPES(FLOAT_BIT),
    ANY_DTYPE = PK_DTYPE_BITS,
    OPTIONAL = PK_OPTIONAL,
    IN_PLACE = PK_IN_PLACE,
    ADDEND = PK_ADDEND,
    NARROW = PK_NARROW,

    FLOATS = 1 << PK_F32 | FLOAT64,
    FLOATS_OR_INT64 = FLOATS | INT64,
    ONLY_INT64 = INT64,
    ONLY_FLOAT64 = FLOAT64,

    EVERY_ENGINE = false,
    CPU_ONLY = true
};
_Static_assert((int)PK_DTYPE_BITS < (int)PK_SHARED_DTYPE, "the dtypes' bits lie below the marks");

#define KERNEL(kernel, engines, dtype_set, list, ...)                                              \
    static const pk_argument kernel##_arguments[] = {list};                                        \
    static const pk_signature kernel##_signature = {.name = #kernel,                               \
                                                    .cpu_only = engines,                           \
                                                    .dtypes = dtype_set,                           \
                                                    .arguments = kernel##_arguments,               \
                                                    .n_arguments = COUNT(kernel##_arguments),      \
                                                    __VA_ARGS__};
#define TENSOR(group, name, marks) {#name, PK_GROUP_##group, PK_TENSOR, false, marks, NULL},
#define TENSOR_LIST(group, name, marks) {#name, PK_GROUP_##group, PK_TENSOR, true, marks, NULL},
#define PARAM(name, type, c_type, member, mode) {#name, PK_GROUP_param, type, false, 0, mode},
#define FLAG_LIST(name) {#name, PK_GROUP_param, PK_FLAG, true, 0, NULL},
#include "kernel_table.h"

static const pk_signature *const signatures[] = {
#define KERNEL(name, ...) &name##_signature,
#include "kernel_table.h"
};

const pk_signature *pk_signature_of(int id) {
    return id >= 0 && id < PK_KERNEL_COUNT ? signatures[id] : NULL;
}

const char *pk_kernel_name(int id) {
    const pk_signature *kernel = pk_signature_of(id);
    return kernel ? kernel->name : NULL;
}

const pk_mode *pk_mode_at(int index) {
    return index >= 0 && index < COUNT(modes) ? modes[index] : NULL;
}
