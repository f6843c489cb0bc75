/* Chooses a kernel's build at run time: by ISA, then by dtype. */
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

#include "signatures.h"

/* The builds that each set of dtypes in the table calls for, with the ends of their symbols. */
#define FLOATS(BUILD, name, isa) BUILD(name, isa, PK_F32, 32) ONLY_FLOAT64(BUILD, name, isa)
#define FLOATS_OR_INT64(BUILD, name, isa) FLOATS(BUILD, name, isa) ONLY_INT64(BUILD, name, isa)
#define ONLY_FLOAT64(BUILD, name, isa) BUILD(name, isa, PK_F64, 64)
#define ONLY_INT64(BUILD, name, isa) BUILD(name, isa, PK_I64, int64)

#define DECLARE(name, isa, dtype, suffix) extern const pk_kernel pk_##name##_##isa##_##suffix;
#define ENTRY(name, isa, dtype, suffix) [PK_KERNEL_##name][dtype] = &pk_##name##_##isa##_##suffix,

#define KERNEL(name, engines, dtypes, ...)                                                         \
    dtypes(DECLARE, name, generic) dtypes(DECLARE, name, avx2) dtypes(DECLARE, name, avx512)
#include "kernel_table.h"

extern const pk_isa_traits pk_traits_generic_64, pk_traits_avx2_64, pk_traits_avx512_64;

typedef struct {
    const char *name;
    const pk_isa_traits *traits;
    bool (*supported)(void);
    const pk_kernel *kernels[PK_KERNEL_COUNT][PK_DTYPE_COUNT];
} isa_build;

static bool always(void) {
    return true;
}

#ifdef PK_AVX2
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
     &pk_traits_avx512_64,
     has_avx512,
     {
#define KERNEL(name, engines, dtypes, ...) dtypes(ENTRY, name, avx512)
#include "kernel_table.h"
     }},
#endif
#ifdef PK_AVX2
    {"avx2",
     &pk_traits_avx2_64,
     has_avx2,
     {
#define KERNEL(name, engines, dtypes, ...) dtypes(ENTRY, name, avx2)
#include "kernel_table.h"
     }},
#endif
    {"generic",
     &pk_traits_generic_64,
     always,
     {
#define KERNEL(name, engines, dtypes, ...) dtypes(ENTRY, name, generic)
#include "kernel_table.h"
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

const pk_isa_traits *pk_isa_traits_of(int isa) {
    const isa_build *build = isa == PK_DEFAULT_ISA ? current() : available(isa);
    return build ? build->traits : NULL;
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

const pk_kernel *pk_build(int isa, int id, int dtype) {
    const isa_build *build = isa == PK_DEFAULT_ISA ? current() : available(isa);
    bool known = id >= 0 && id < PK_KERNEL_COUNT && dtype >= 0 && dtype < PK_DTYPE_COUNT;
    return build && known ? build->kernels[id][dtype] : NULL;
}

const pk_kernel *pk_resolve_on(int isa, int id, const pk_call *call, pk_error *error) {
    const pk_signature *signature = pk_signature_of(id);
    if (!signature) {
        snprintf(error->text, sizeof error->text, "there is no kernel number %d", id);
        return NULL;
    }
    pk_layout layouts[PK_GROUP_COUNT];
    if (!pk_lay_out(signature, call, layouts, error)) return NULL;
    int dtype = pk_check(signature, call, layouts, error);
    if (dtype < 0) return NULL;
    const pk_kernel *kernel = pk_build(isa, id, dtype);
    if (!kernel) snprintf(error->text, sizeof error->text, "this CPU has no ISA number %d", isa);
    return kernel;
}
