/* Exports the tables of the C headers, so that Python declares none of them a second time. */
#include "binding.h"
#include "signatures.h"
#include "shared/sums.h"

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

/* Makes item `index` of `table`, as a new reference. */
typedef PyObject *item_maker(const void *table, int index);

static PyObject *tuple_of(item_maker *make, const void *table, int count) {
    PyObject *items = PyTuple_New(count);
    for (int i = 0; items && i < count; i++) {
        PyObject *item = make(table, i);
        if (!item || PyTuple_SetItem(items, i, item) < 0) Py_CLEAR(items);
    }
    return items;
}

static PyObject *make_string(const void *table, int index) {
    return PyUnicode_FromString(((const char *const *)table)[index]);
}

static PyObject *truth(bool value) {
    return value ? Py_True : Py_False;
}

static PyObject *make_argument(const void *table, int index) {
    static const char *const groups[] = {
        [PK_GROUP_out] = "outs", [PK_GROUP_in] = "ins", [PK_GROUP_param] = "params"};
    static const char *const types[] = {[PK_TENSOR] = "tensor", [PK_INT] = "int",
                                        [PK_FLOAT] = "float",   [PK_FLAG] = "flag",
                                        [PK_MODE] = "mode",     [PK_PROGRAM] = "program"};
    const pk_argument *it = (const pk_argument *)table + index;
    // clang-format off
    return Py_BuildValue("{ss ss ss sz sO sO sO sO sO}",
        "name", it->name,
        "group", groups[it->group],
        "type", types[it->type],
        "mode", it->mode ? it->mode->name : NULL,
        "repeated", truth(it->repeated),
        "optional", truth(it->marks & PK_OPTIONAL),
        "in_place", truth(it->marks & PK_IN_PLACE),
        "narrow", truth(it->marks & PK_NARROW),
        "addend", truth(it->marks & PK_ADDEND));
    // clang-format on
}

static PyObject *make_signature(const void *Py_UNUSED(table), int id) {
    const pk_signature *it = pk_signature_of(id);
    // clang-format off
    return Py_BuildValue("{ss sN sI sO sO sO sO sO sO sO sO sO ss ss}",
        "name", it->name,
        "arguments", tuple_of(make_argument, it->arguments, it->n_arguments),
        "dtypes", it->dtypes,
        "cpu_only", truth(it->cpu_only),
        "primitive", truth(it->primitive),
        "elementwise", truth(it->elementwise),
        "takes_epilogue", truth(it->takes_epilogue),
        "cheap_to_repeat", truth(it->cheap_to_repeat),
        "updates", truth(it->updates),
        "separable", truth(it->separable),
        "strided_rows", truth(it->strided_rows),
        "by_rows", truth(it->by_rows),
        "continued_by", it->continued_by ? it->continued_by : "",
        "checks", it->checks ? it->checks : "");
    // clang-format on
}

static PyObject *make_kernel_name(const void *Py_UNUSED(table), int id) {
    return PyUnicode_FromString(pk_kernel_name(id));
}

static PyObject *make_isa_name(const void *Py_UNUSED(table), int index) {
    return PyUnicode_FromString(pk_isa_available(index));
}

static PyObject *make_isa_has_fma(const void *Py_UNUSED(table), int index) {
    return PyBool_FromLong(pk_isa_traits_of(index)->has_fma);
}

static PyObject *make_mode(const void *Py_UNUSED(table), int index) {
    const pk_mode *it = pk_mode_at(index);
    return Py_BuildValue("sN", it->name, tuple_of(make_string, it->values, it->count));
}

static PyObject *make_dtype(const void *Py_UNUSED(table), int id) {
    const pk_dtype_info *it = &pk_dtypes[id];
    return Py_BuildValue("snOOi", it->name, (Py_ssize_t)it->size, truth(it->is_float),
                         numpy_dtype(it->compute), it->rank);
}

typedef struct {
    const char *name;
    int value;
} named_int;

static PyObject *make_name(const void *table, int index) {
    return PyUnicode_FromString(((const named_int *)table)[index].name);
}

static PyObject *make_value(const void *table, int index) {
    return PyLong_FromLong(((const named_int *)table)[index].value);
}

static PyObject *make_pair(const void *table, int index) {
    return Py_BuildValue("NN", make_name(table, index), make_value(table, index));
}

/* Each formula's name and arity. */
#define FORMULA1(name, ...) {#name, 1},
#define FORMULA2(name, ...) {#name, 2},
#define FORMULA3(name, ...) {#name, 3},
#define FORMULA4(name, ...) {#name, 4},
static const named_int formulas[] = {
#include "shared/formulas.h"
};
static const named_int integer_formulas[] = {
#include "shared/integer_formulas.h"
};

#define CUDA_CONSTANT(name, value) {#name, value},
static const named_int cuda_constants[] = {
#include "shared/cuda_constants.h"
};

#define LIMIT(name) {#name, PK_##name}
static const named_int limits[] = {LIMIT(MAX_RANK),  LIMIT(MAX_INPUTS),  LIMIT(MAX_CONSTANTS),
                                   LIMIT(MAX_STEPS), LIMIT(MAX_OUTPUTS), LIMIT(MAX_ARITY)};

int add_tables(PyObject *module) {
    int n_isas = 0, n_modes = 0;
    while (pk_isa_available(n_isas)) n_isas++;
    while (pk_mode_at(n_modes)) n_modes++;
    const struct {
        const char *name;
        item_maker *make;
        const void *table;
        int count;
    } tables[] = {
        {"KERNELS", make_kernel_name, NULL, PK_KERNEL_COUNT},
        {"SIGNATURES", make_signature, NULL, PK_KERNEL_COUNT},
        {"MODES", make_mode, NULL, n_modes},
        {"DTYPES", make_dtype, NULL, PK_DTYPE_COUNT},
        {"ISAS", make_isa_name, NULL, n_isas},
        {"ISA_HAS_FMA", make_isa_has_fma, NULL, n_isas},
        {"FORMULAS", make_name, formulas, COUNT(formulas)},
        {"FORMULA_ARITIES", make_value, formulas, COUNT(formulas)},
        {"INTEGER_FORMULAS", make_name, integer_formulas, COUNT(integer_formulas)},
        {"CUDA_CONSTANTS", make_pair, cuda_constants, COUNT(cuda_constants)},
    };
    for (int i = 0; i < COUNT(tables); i++) {
        PyObject *items = tuple_of(tables[i].make, tables[i].table, tables[i].count);
        int status = PyModule_AddObjectRef(module, tables[i].name, items);
        Py_XDECREF(items);
        if (status < 0) return -1;
    }
    for (int i = 0; i < COUNT(limits); i++)
        if (PyModule_AddIntConstant(module, limits[i].name, limits[i].value) < 0) return -1;
    return 0;
}
