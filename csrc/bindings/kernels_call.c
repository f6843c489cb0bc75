/* Reads Python's Tensors and params into a pk_call. */
#include "kernels_binding.h"

static PyObject *s_buffer, *s_offset, *s_shape, *s_strides, *s_dtype, *s_ptr;

int binding_init(void) {
    s_buffer = PyUnicode_InternFromString("buffer");
    s_offset = PyUnicode_InternFromString("offset");
    s_shape = PyUnicode_InternFromString("shape");
    s_strides = PyUnicode_InternFromString("strides");
    s_dtype = PyUnicode_InternFromString("dtype");
    s_ptr = PyUnicode_InternFromString("ptr");
    return s_buffer && s_offset && s_shape && s_strides && s_dtype && s_ptr ? 0 : -1;
}

static int read_ints(PyObject *tensor, PyObject *name, int64_t *to) {
    PyObject *items = PyObject_GetAttr(tensor, name);
    if (!items) return -1;
    int count = -1;
    if (PyTuple_Check(items) && PyTuple_GET_SIZE(items) <= PK_MAX_RANK) {
        count = (int)PyTuple_GET_SIZE(items);
        for (int d = 0; d < count; d++) to[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(items, d));
    } else {
        PyErr_Format(PyExc_ValueError, "%U must be a tuple of up to %d ints", name, PK_MAX_RANK);
    }
    Py_DECREF(items);
    return PyErr_Occurred() ? -1 : count;
}

static int read_dtype(PyObject *tensor) {
    PyObject *dtype = PyObject_GetAttr(tensor, s_dtype);
    if (!dtype) return -1;
    int number = PyArray_DescrCheck(dtype) ? ((PyArray_Descr *)dtype)->type_num : NPY_NOTYPE;
    Py_DECREF(dtype);
    switch (number) {
    case NPY_FLOAT32: return PK_F32;
    case NPY_FLOAT64: return PK_F64;
    case NPY_INT64: return PK_I64;
    case NPY_BOOL: return PK_BOOL;
    }
    PyErr_SetString(PyExc_TypeError, "kernels take float32, float64, int64 and bool");
    return -1;
}

static int read_layout(PyObject *tensor, pk_tensor *to) {
    if ((to->dtype = read_dtype(tensor)) < 0) return -1;
    if ((to->rank = read_ints(tensor, s_shape, to->shape)) < 0) return -1;
    return read_ints(tensor, s_strides, to->strides) < 0 ? -1 : 0;
}

int read_pointer(PyObject *buffer, void **to) {
    PyObject *ptr = PyObject_GetAttr(buffer, s_ptr);
    if (!ptr) return -1;
    *to = PyLong_AsVoidPtr(ptr);
    Py_DECREF(ptr);
    return PyErr_Occurred() ? -1 : 0;
}

int read_tensor(PyObject *tensor, pk_tensor *to) {
    if (read_layout(tensor, to) < 0) return -1;
    PyObject *buffer = PyObject_GetAttr(tensor, s_buffer);
    PyObject *offset = buffer ? PyObject_GetAttr(tensor, s_offset) : NULL;
    if (offset && read_pointer(buffer, &to->data) == 0) {
        int64_t bytes = PyLong_AsLongLong(offset) * (int64_t)pk_itemsize(to->dtype);
        to->data = (char *)to->data + bytes;
    }
    Py_XDECREF(buffer);
    Py_XDECREF(offset);
    return PyErr_Occurred() ? -1 : 0;
}

static int read_tensors(PyObject *items, bool with_data, pk_tensor *to) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items); i++) {
        PyObject *item = PySequence_Fast_GET_ITEM(items, i);
        if (item == Py_None) {
            to[i] = (pk_tensor){.data = NULL};
        } else {
            to[i].data = &to[i]; /* without data, any address says that the operand is present */
            if ((with_data ? read_tensor : read_layout)(item, &to[i]) < 0) return -1;
        }
    }
    return 0;
}

static int read_params(PyObject *items, pk_param *to) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items); i++) {
        PyObject *item = PySequence_Fast_GET_ITEM(items, i);
        if (item == Py_None) {
            to[i].program = NULL;
        } else if (PyFloat_Check(item)) {
            to[i].f = PyFloat_AS_DOUBLE(item);
        } else if (PyBytes_Check(item) && PyBytes_GET_SIZE(item) == sizeof(pk_program)) {
            to[i].program = (const pk_program *)PyBytes_AS_STRING(item);
        } else if ((to[i].i = PyLong_AsLongLong(item)) == -1 && PyErr_Occurred()) {
            return -1;
        }
    }
    return 0;
}

int bind_call(PyObject *const *parts, int threads, bool with_data, bound_call *to) {
    long id = PyLong_AsLong(parts[0]);
    bool valid = pk_kernel_name((int)id) != NULL;
    for (int i = 1; i < 4; i++) valid &= PyTuple_Check(parts[i]) || PyList_Check(parts[i]);
    if (!valid) {
        PyErr_SetString(PyExc_TypeError, "expected a kernel id, outs, ins and params");
        return -1;
    }
    pk_call *call = &to->call;
    *call = (pk_call){.n_out = (int)PySequence_Fast_GET_SIZE(parts[1]),
                      .n_in = (int)PySequence_Fast_GET_SIZE(parts[2]),
                      .n_param = (int)PySequence_Fast_GET_SIZE(parts[3]),
                      .threads = threads};
    size_t n_tensors = (size_t)call->n_out + (size_t)call->n_in;
    pk_tensor *tensors =
        PyMem_Malloc(n_tensors * sizeof(pk_tensor) + call->n_param * sizeof(pk_param));
    if (!tensors) {
        PyErr_NoMemory();
        return -1;
    }
    pk_param *params = (pk_param *)(tensors + n_tensors);
    if (read_tensors(parts[1], with_data, tensors) < 0 ||
        read_tensors(parts[2], with_data, tensors + call->n_out) < 0 ||
        read_params(parts[3], params) < 0) {
        PyMem_Free(tensors);
        return -1;
    }
    call->out = tensors;
    call->in = tensors + call->n_out;
    call->param = params;
    to->storage = tensors;
    to->kernel = pk_resolve((int)id, call);
    return 0;
}

void release_call(bound_call *bound) {
    PyMem_Free(bound->storage);
}

size_t scratch_bytes(const bound_call *bound) {
    return bound->kernel->scratch ? bound->kernel->scratch(&bound->call) : 0;
}

PyObject *raise_fault(const pk_fault *fault, Py_ssize_t position) {
    PyObject *args =
        Py_BuildValue("LLn", (long long)fault->value, (long long)fault->limit, position);
    if (args) PyErr_SetObject(PyExc_IndexError, args);
    Py_XDECREF(args);
    return NULL;
}
