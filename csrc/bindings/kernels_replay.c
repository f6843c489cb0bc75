/* Replay: a list of launches, read from Python once and then run with the GIL released. */
#include "kernels_binding.h"

#include <time.h>

typedef struct {
    PyObject_HEAD
    PyObject *source; /* the arguments, which own all the memory that the rest points into */
    PyObject *names;
    bound_call *calls;
    pk_tensor *inputs, *outputs;
    int64_t **counters;
    Py_ssize_t n_calls, n_inputs, n_outputs, n_counters;
} replay;

static void replay_dealloc(replay *self) {
    for (Py_ssize_t i = 0; i < self->n_calls; i++) release_call(&self->calls[i]);
    PyMem_Free(self->calls);
    PyMem_Free(self->inputs);
    PyMem_Free(self->outputs);
    PyMem_Free(self->counters);
    Py_XDECREF(self->source);
    Py_TYPE(self)->tp_free(self);
}

/* Each launch is (id, outs, ins, params, scratch tensor or None). */
static int bind_calls(replay *self, PyObject *launches, int threads) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(launches); i++) {
        PyObject *parts[5];
        pk_tensor scratch = {.data = NULL};
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(launches, i), "OOOOO", &parts[0], &parts[1],
                              &parts[2], &parts[3], &parts[4]) ||
            (parts[4] != Py_None && read_tensor(parts[4], &scratch) < 0) ||
            bind_call(parts, threads, true, &self->calls[i]) < 0)
            return -1;
        self->n_calls++;
        self->calls[i].call.scratch = scratch.data;
        size_t given = scratch.data ? pk_size(&scratch) * pk_itemsize(scratch.dtype) : 0;
        if (scratch_bytes(&self->calls[i]) > given) {
            PyErr_Format(PyExc_ValueError, "launch %zd needs more scratch than it was given", i);
            return -1;
        }
    }
    return 0;
}

static int read_all(PyObject *tensors, pk_tensor *to) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tensors); i++)
        if (read_tensor(PyTuple_GET_ITEM(tensors, i), &to[i]) < 0) return -1;
    return 0;
}

/* Replay(launches, threads, input names, inputs, outputs, counters) */
static PyObject *replay_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *launches, *names, *inputs, *outputs, *counters;
    int threads;
    if (!PyArg_ParseTuple(args, "O!iO!O!O!O!", &PyTuple_Type, &launches, &threads, &PyTuple_Type,
                          &names, &PyTuple_Type, &inputs, &PyTuple_Type, &outputs, &PyTuple_Type,
                          &counters))
        return NULL;
    if (PyTuple_GET_SIZE(names) != PyTuple_GET_SIZE(inputs))
        return PyErr_Format(PyExc_ValueError, "every input needs a name");
    replay *self = (replay *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->source = Py_NewRef(args);
    self->names = names;
    self->n_inputs = PyTuple_GET_SIZE(inputs);
    self->n_outputs = PyTuple_GET_SIZE(outputs);
    self->n_counters = PyTuple_GET_SIZE(counters);
    self->calls = PyMem_New(bound_call, PyTuple_GET_SIZE(launches));
    self->inputs = PyMem_New(pk_tensor, self->n_inputs);
    self->outputs = PyMem_New(pk_tensor, self->n_outputs);
    self->counters = PyMem_New(int64_t *, self->n_counters);
    if (!self->calls || !self->inputs || !self->outputs || !self->counters) PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < self->n_counters && !PyErr_Occurred(); i++) {
        void *address;
        if (read_pointer(PyTuple_GET_ITEM(counters, i), &address) == 0) self->counters[i] = address;
    }
    if (PyErr_Occurred() || bind_calls(self, launches, threads) < 0 ||
        read_all(inputs, self->inputs) < 0 || read_all(outputs, self->outputs) < 0)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}

static int run_calls(replay *self, double *seconds) {
    pk_fault fault;
    Py_ssize_t done = 0;
    PyThreadState *state = PyEval_SaveThread();
    for (; done < self->n_calls; done++) {
        bound_call *bound = &self->calls[done];
        bound->call.fault = &fault;
        double start = seconds ? now() : 0;
        if (bound->kernel->run(&bound->call) != PK_OK) break;
        if (seconds) seconds[done] = now() - start;
    }
    PyEval_RestoreThread(state);
    if (done < self->n_calls) {
        raise_fault(&fault, done);
        return -1;
    }
    for (Py_ssize_t i = 0; i < self->n_counters; i++) ++*self->counters[i];
    return 0;
}

static PyObject *replay_run(replay *self, PyObject *Py_UNUSED(unused)) {
    return run_calls(self, NULL) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *replay_timed(replay *self, PyObject *Py_UNUSED(unused)) {
    npy_intp count = self->n_calls;
    PyObject *seconds = PyArray_SimpleNew(1, &count, NPY_FLOAT64);
    if (seconds && run_calls(self, PyArray_DATA((PyArrayObject *)seconds)) < 0) Py_CLEAR(seconds);
    return seconds;
}

static const int numpy_types[] = {
    [PK_F32] = NPY_FLOAT32, [PK_F64] = NPY_FLOAT64, [PK_I64] = NPY_INT64, [PK_BOOL] = NPY_BOOL};

static bool copy_in(PyObject *given, const pk_tensor *to) {
    if (!given || !PyArray_CheckExact(given)) return false;
    PyArrayObject *array = (PyArrayObject *)given;
    if (PyArray_TYPE(array) != numpy_types[to->dtype] || !PyArray_ISNOTSWAPPED(array) ||
        !PyArray_IS_C_CONTIGUOUS(array) || PyArray_NDIM(array) != to->rank)
        return false;
    for (int d = 0; d < to->rank; d++)
        if (PyArray_DIM(array, d) != to->shape[d]) return false;
    memmove(to->data, PyArray_DATA(array), PyArray_NBYTES(array));
    return true;
}

static PyObject *new_outputs(replay *self) {
    PyObject *arrays = PyTuple_New(self->n_outputs);
    for (Py_ssize_t i = 0; arrays && i < self->n_outputs; i++) {
        const pk_tensor *t = &self->outputs[i];
        npy_intp shape[PK_MAX_RANK];
        for (int d = 0; d < t->rank; d++) shape[d] = t->shape[d];
        PyObject *array = PyArray_SimpleNew(t->rank, shape, numpy_types[t->dtype]);
        if (!array || PyTuple_SetItem(arrays, i, array) < 0) Py_CLEAR(arrays);
    }
    return arrays;
}

/* call(args, kwargs): copies the inputs in, runs, and returns a tuple of new output arrays. Returns
 * None, with nothing run, unless the inputs are contiguous arrays of the planned shapes and types.
 */
static PyObject *replay_call(replay *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0]) || !PyDict_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected a tuple and a dict");
    Py_ssize_t positional = PyTuple_GET_SIZE(args[0]);
    if (positional + PyDict_GET_SIZE(args[1]) != self->n_inputs) Py_RETURN_NONE;
    for (Py_ssize_t i = 0; i < self->n_inputs; i++) {
        PyObject *given = i < positional
                              ? PyTuple_GET_ITEM(args[0], i)
                              : PyDict_GetItem(args[1], PyTuple_GET_ITEM(self->names, i));
        if (!copy_in(given, &self->inputs[i])) Py_RETURN_NONE;
    }
    /* Allocated first, so that nothing can fail once the step has changed any state. */
    PyObject *arrays = new_outputs(self);
    if (arrays && run_calls(self, NULL) < 0) Py_CLEAR(arrays);
    for (Py_ssize_t i = 0; arrays && i < self->n_outputs; i++) {
        PyArrayObject *array = (PyArrayObject *)PyTuple_GET_ITEM(arrays, i);
        memcpy(PyArray_DATA(array), self->outputs[i].data, PyArray_NBYTES(array));
    }
    return arrays;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)replay_run, METH_NOARGS, NULL},
    {"timed", (PyCFunction)replay_timed, METH_NOARGS, NULL},
    {"call", (PyCFunction)(void (*)(void))replay_call, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject replay_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "graph.engines._kernels.Replay",
    .tp_basicsize = sizeof(replay),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = replay_new,
    .tp_dealloc = (destructor)replay_dealloc,
    .tp_methods = methods,
};
