/* graph.engines._kernels: single launches, and the lists of kernels, formulas and ISAs. */
#define PK_MODULE_INIT
#include "kernels_binding.h"
#include "pool.h"

static int bind_arguments(PyObject *const *args, Py_ssize_t count, Py_ssize_t expected,
                          bool with_data, bound_call *to) {
    long threads = count == expected ? PyLong_AsLong(args[4]) : 0;
    if (threads >= 1 && threads <= PK_MAX_THREADS)
        return bind_call(args, (int)threads, with_data, to);
    PyErr_SetString(PyExc_TypeError, "expected a launch and a thread count");
    return -1;
}

/* launch(id, outs, ins, params, threads, lease) */
static PyObject *launch(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    bound_call bound;
    if (bind_arguments(args, count, 6, true, &bound) < 0) return NULL;
    PyObject *scratch = NULL, *result = NULL;
    size_t bytes = scratch_bytes(&bound);
    if (bytes) scratch = PyObject_CallFunction(args[5], "Ks", (unsigned long long)bytes, "scratch");
    if (!bytes || (scratch && read_pointer(scratch, &bound.call.scratch) == 0)) {
        pk_fault fault;
        bound.call.fault = &fault;
        PyThreadState *state = PyEval_SaveThread();
        pk_status status = bound.kernel->run(&bound.call);
        PyEval_RestoreThread(state);
        result = status == PK_OK ? Py_NewRef(Py_None) : raise_fault(&fault, 0);
    }
    Py_XDECREF(scratch);
    release_call(&bound);
    return result;
}

/* scratch(id, outs, ins, params, threads) */
static PyObject *scratch(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    bound_call bound;
    if (bind_arguments(args, count, 5, false, &bound) < 0) return NULL;
    size_t bytes = scratch_bytes(&bound);
    release_call(&bound);
    return PyLong_FromSize_t(bytes);
}

static PyObject *isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    return PyUnicode_FromString(pk_isa());
}

static PyObject *select_isa(PyObject *Py_UNUSED(module), PyObject *name) {
    const char *text = PyUnicode_AsUTF8(name);
    return text ? PyBool_FromLong(pk_isa_select(text)) : NULL;
}

static PyObject *swap_flush_bits(PyObject *Py_UNUSED(module), PyObject *given) {
    unsigned long bits = PyLong_AsUnsignedLong(given);
    return PyErr_Occurred() ? NULL : PyLong_FromUnsignedLong(pk_swap_flush_bits((uint32_t)bits));
}

static const char *formula_name(int id) {
    static const char *const names[] = {
#define FORMULA1(name, ...) #name,
#define FORMULA2 FORMULA1
#define FORMULA3 FORMULA1
#define FORMULA4 FORMULA1
#include "shared/formulas.h"
        NULL};
    return names[id];
}

static const char *integer_formula_name(int id) {
    static const char *const names[] = {
#include "shared/integer_formulas.h"
        NULL};
    return names[id];
}

static int add_names(PyObject *module, const char *attribute, const char *(*name_of)(int)) {
    int count = 0;
    while (name_of(count)) count++;
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) {
        PyObject *name = PyUnicode_FromString(name_of(i));
        if (!name || PyTuple_SetItem(names, i, name) < 0) Py_CLEAR(names);
    }
    int status = PyModule_AddObjectRef(module, attribute, names);
    Py_XDECREF(names);
    return status;
}

static PyMethodDef methods[] = {
    {"launch", (PyCFunction)(void (*)(void))launch, METH_FASTCALL, NULL},
    {"scratch", (PyCFunction)(void (*)(void))scratch, METH_FASTCALL, NULL},
    {"isa", isa, METH_NOARGS, NULL},
    {"select_isa", select_isa, METH_O, NULL},
    {"swap_flush_bits", swap_flush_bits, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "graph.engines._kernels",
                                 .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    import_array();
    PyObject *module = binding_init() == 0 ? PyModule_Create(&definition) : NULL;
    if (module && (add_names(module, "KERNELS", pk_kernel_name) < 0 ||
                   add_names(module, "FORMULAS", formula_name) < 0 ||
                   add_names(module, "INTEGER_FORMULAS", integer_formula_name) < 0 ||
                   add_names(module, "ISAS", pk_isa_available) < 0 ||
                   PyModule_AddIntConstant(module, "MAX_THREADS", PK_MAX_THREADS) < 0 ||
                   PyModule_AddIntConstant(module, "FLUSH_BITS", pk_flush_bits) < 0 ||
                   PyModule_AddType(module, &replay_type) < 0))
        Py_CLEAR(module);
    return module;
}
