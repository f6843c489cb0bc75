/* Chooses a kernel's build at run time: by ISA, then by float type. */
#include <stdatomic.h>
#include <string.h>

#include "kernels.h"

#define BOTH_TYPES(name, isa) pk_##name##_##isa##_32, pk_##name##_##isa##_64
#define KERNEL(name)                                                                               \
    extern const pk_kernel BOTH_TYPES(name, generic), BOTH_TYPES(name, avx2),                      \
        BOTH_TYPES(name, avx512);
#include "kernel_list.h"
#undef KERNEL

static const char *const names[] = {
#define KERNEL(name) #name,
#include "kernel_list.h"
#undef KERNEL
};
enum { N_KERNELS = sizeof names / sizeof *names };

typedef struct {
    const char *name;
    bool (*supported)(void);
    const pk_kernel *kernels[N_KERNELS][2];
} isa_build;

static bool always(void) {
    return true;
}

#ifdef __x86_64__
static bool has_avx2(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}
#endif

#ifdef PK_AVX512
static bool has_avx512(void) {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw");
}
#endif

static const isa_build builds[] = {
#ifdef PK_AVX512
    {"avx512",
     has_avx512,
     {
#define KERNEL(name) {&pk_##name##_avx512_32, &pk_##name##_avx512_64},
#include "kernel_list.h"
#undef KERNEL
     }},
#endif
#ifdef __x86_64__
    {"avx2",
     has_avx2,
     {
#define KERNEL(name) {&pk_##name##_avx2_32, &pk_##name##_avx2_64},
#include "kernel_list.h"
#undef KERNEL
     }},
#endif
    {"generic",
     always,
     {
#define KERNEL(name) {&pk_##name##_generic_32, &pk_##name##_generic_64},
#include "kernel_list.h"
#undef KERNEL
     }},
};
enum { N_BUILDS = sizeof builds / sizeof *builds };

static _Atomic(const isa_build *) selected;

static const isa_build *available(int index) {
    for (int i = 0; i < N_BUILDS; i++)
        if (builds[i].supported() && index-- == 0) return &builds[i];
    return NULL;
}

static const isa_build *current(void) {
    if (!selected) selected = available(0);
    return selected;
}

const char *pk_isa_available(int index) {
    const isa_build *build = available(index);
    return build ? build->name : NULL;
}

bool pk_isa_select(const char *name) {
    const isa_build *build;
    for (int i = 0; (build = available(i)); i++)
        if (strcmp(build->name, name) == 0) {
            selected = build;
            return true;
        }
    return false;
}

const char *pk_isa(void) {
    return current()->name;
}

const char *pk_kernel_name(int id) {
    return id >= 0 && id < N_KERNELS ? names[id] : NULL;
}

static const pk_tensor *first_float(const pk_tensor *tensors, int count) {
    for (int i = 0; i < count; i++)
        if (tensors[i].data && tensors[i].dtype <= PK_F64) return &tensors[i];
    return NULL;
}

/* A map runs in its program's type, and any other kernel in that of its first float operand.
 * The float64 build also serves calls with no float in them. */
static int float_type(int id, const pk_call *call) {
    if (strcmp(names[id], "map") == 0) return call->param[0].program->dtype;
    const pk_tensor *t = first_float(call->out, call->n_out);
    if (!t) t = first_float(call->in, call->n_in);
    return t ? t->dtype : PK_F64;
}

const pk_kernel *pk_resolve(int id, const pk_call *call) {
    return current()->kernels[id][float_type(id, call) != PK_F32];
}
