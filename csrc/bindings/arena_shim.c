/* The module, and what its types share. */
#define ARENA_SHIM_IMPORTS_NUMPY
#include "arena_shim.h"

#include "arena_cuda.h"

int shim_parse(const char *function, const char *const *names, PyObject **values, FAST_ARGS) {
    Py_ssize_t count = 0;
    while (names[count]) count++;
    if (nargs > count) {
        PyErr_Format(PyExc_TypeError, "%s() takes at most %zd arguments", function, count);
        return -1;
    }
    for (Py_ssize_t i = 0; i < nargs; i++) values[i] = args[i];
    for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); k++) {
        PyObject *keyword = PyTuple_GET_ITEM(keywords, k);
        Py_ssize_t i = nargs;
        while (i < count && PyUnicode_CompareWithASCIIString(keyword, names[i]) != 0) i++;
        if (i == count) {
            PyErr_Format(PyExc_TypeError, "%s() got an unexpected or repeated argument %R",
                         function, keyword);
            return -1;
        }
        values[i] = args[nargs + k];
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        if (values[i]) continue;
        PyErr_Format(PyExc_TypeError, "%s() is missing the argument '%s'", function, names[i]);
        return -1;
    }
    return 0;
}

PyObject *shim_raise_result(PyObject *error) {
    if (!error) return NULL;
    if (PyExceptionInstance_Check(error))
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    else
        PyErr_Format(PyExc_TypeError, "expected an exception to raise, and got %R", error);
    Py_DECREF(error);
    return NULL;
}

PyObject *shim_raise(Heap *heap, const char *method, PyObject *argument) {
    return shim_raise_result(PyObject_CallMethod((PyObject *)heap, method, "(O)", argument));
}

bool shim_enter_python(shim_python_state *state) {
    if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return false;
    state->gil = PyGILState_Ensure();
    PyErr_Fetch(&state->type, &state->value, &state->traceback);
    state->collects = PyGC_Disable();
    return true;
}

void shim_leave_python(shim_python_state *state) {
    if (state->collects) PyGC_Enable();
    PyErr_Restore(state->type, state->value, state->traceback);
    PyGILState_Release(state->gil);
}

static PyMethodDef functions[] = {
    {"set_numpy_handler", shim_set_numpy_handler, METH_O,
     "Sets NumPy's allocator for the current context, and returns the one before."},
    {"current_stack", stack_current, METH_NOARGS, "The stack as a trace would note it."},
    {"after_fork", no_reset_after_fork, METH_NOARGS,
     "In a forked child, ends the no_reset scopes of the threads that were left behind."},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "arena._shim",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__shim(void) {
    if (PyArray_ImportNumPyAPI() < 0) return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module &&
        (PyModule_AddType(module, &HeapType) < 0 || PyModule_AddType(module, &BlockType) < 0 ||
         PyModule_AddType(module, &PinType) < 0 || PyModule_AddType(module, &LabelType) < 0 ||
         PyModule_AddType(module, &NoResetType) < 0 || PyModule_AddType(module, &HooksType) < 0 ||
         PyModule_AddType(module, &SavedType) < 0 || PyModule_AddType(module, &FillLogType) < 0 ||
         PyModule_AddIntConstant(module, "CUDA_FILL", (long)(uintptr_t)cuda_fill) < 0 ||
         PyModule_AddIntConstant(module, "CUDA_COMMIT", (long)(uintptr_t)cuda_commit) < 0 ||
         PyModule_AddIntMacro(module, CUDA_GRANULES_PER_PIECE) < 0 || stack_init(module) < 0 ||
         route_init(module) < 0 || hooks_init(module) < 0))
        Py_CLEAR(module);
    return module;
}
