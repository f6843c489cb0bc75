/* graph.engines._kernels: single launches, their check, and the default ISA. */
#define PK_MODULE_INIT
#include "binding.h"
#include "dlpack.h"
#include "pool.h"

/* The launch and its thread count come first. An ISA may follow the `required` arguments. */
static int bind_arguments(PyObject *const *args, Py_ssize_t count, Py_ssize_t required,
                          bool with_data, bound_call *to) {
    long threads = count == required || count == required + 1 ? PyLong_AsLong(args[4]) : 0;
    if (threads < 1 || threads > PK_MAX_THREADS) {
        PyErr_SetString(PyExc_TypeError, "expected a launch and a thread count");
        return -1;
    }
    int isa = PK_DEFAULT_ISA;
    if (count > required && read_isa(args[required], &isa) < 0) return -1;
    return bind_call_on(isa, args, (int)threads, with_data, to);
}

/* Raises IndexError(value, limit). */
static PyObject *raise_fault(const pk_fault *fault) {
    PyObject *args = Py_BuildValue("LL", (long long)fault->value, (long long)fault->limit);
    if (args) PyErr_SetObject(PyExc_IndexError, args);
    Py_XDECREF(args);
    return NULL;
}

/* launch(id, outs, ins, params, threads, lease, isa=None) */
static PyObject *launch(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (!pk_thread_buffer()) return PyErr_NoMemory();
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
        result = status == PK_OK ? Py_NewRef(Py_None) : raise_fault(&fault);
    }
    Py_XDECREF(scratch);
    release_call(&bound);
    return result;
}

/* scratch(id, outs, ins, params, threads, isa=None) */
static PyObject *scratch(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    bound_call bound;
    if (bind_arguments(args, count, 5, false, &bound) < 0) return NULL;
    size_t bytes = scratch_bytes(&bound);
    release_call(&bound);
    return PyLong_FromSize_t(bytes);
}

/* check(id, outs, ins, params) */
static PyObject *check(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 4) return PyErr_Format(PyExc_TypeError, "expected a launch");
    int dtype = check_call(args);
    return dtype < 0 ? NULL : Py_NewRef((PyObject *)numpy_dtype(dtype));
}

static PyObject *register_tensor(PyObject *Py_UNUSED(module), PyObject *type) {
    return set_tensor_type(type) < 0 ? NULL : Py_NewRef(Py_None);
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

/* use_openmp(the address of a pk_openmp, or 0) */
static PyObject *use_openmp(PyObject *Py_UNUSED(module), PyObject *address) {
    const pk_openmp *library = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    pk_use_openmp(library);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"launch", AS_METHOD(launch), METH_FASTCALL, NULL},
    {"scratch", AS_METHOD(scratch), METH_FASTCALL, NULL},
    {"check", AS_METHOD(check), METH_FASTCALL, NULL},
    {"register_tensor", register_tensor, METH_O, NULL},
    {"isa", isa, METH_NOARGS, NULL},
    {"select_isa", select_isa, METH_O, NULL},
    {"swap_flush_bits", swap_flush_bits, METH_O, NULL},
    {"dlpack_view", dlpack_view, METH_O, NULL},
    {"dlpack_arguments", AS_METHOD(dlpack_arguments), METH_FASTCALL, NULL},
    {"block_sums", block_sums, METH_VARARGS, NULL},
    {"use_openmp", use_openmp, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "graph.engines._kernels",
                                 .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    import_array();
    PyObject *module =
        binding_init() == 0 && interrupts_init() == 0 ? PyModule_Create(&definition) : NULL;
    if (module &&
        (add_tables(module) < 0 ||
         PyModule_AddIntConstant(module, "MAX_THREADS", PK_MAX_THREADS) < 0 ||
         PyModule_AddIntConstant(module, "LEAST_OVERLAP", LEAST_OVERLAP) < 0 ||
         PyModule_AddIntConstant(module, "MOST_OVERLAP", MOST_OVERLAP) < 0 ||
         PyModule_AddIntConstant(module, "FLUSH_BITS", pk_flush_bits) < 0 ||
         PyModule_AddType(module, &replay_type) < 0 || PyModule_AddType(module, &guard_type) < 0 ||
         PyModule_AddType(module, &snapshot_type) < 0 ||
         PyModule_AddType(module, &transaction_type) < 0))
        Py_CLEAR(module);
    return module;
}
