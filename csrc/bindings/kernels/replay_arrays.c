/* Copies NumPy arrays into and out of a replay's tensors, and tells calls apart by their arrays. */
#include "replay.h"
#include "pool.h"

static PyObject *view_of(const replay_transfer *t, void *data) {
    Py_INCREF(t->dtype);
    return PyArray_NewFromDescr(&PyArray_Type, t->dtype, t->rank, t->shape, t->strides, data,
                                NPY_ARRAY_WRITEABLE, NULL);
}

PyObject *new_array_for(const replay_transfer *t) {
    Py_INCREF(t->dtype);
    return PyArray_SimpleNewFromDescr(t->rank, t->shape, t->dtype);
}

static bool has_shape(PyArrayObject *array, const replay_transfer *t) {
    return PyArray_NDIM(array) == t->rank &&
           PyArray_CompareLists(PyArray_DIMS(array), t->shape, t->rank);
}

typedef struct {
    char *to;
    const char *from;
    size_t nbytes, share;
} copy_job;

static void copy_share(void *context, int64_t task, int Py_UNUSED(worker)) {
    const copy_job *job = context;
    const size_t start = (size_t)task * job->share;
    memcpy(job->to + start, job->from + start, Py_MIN(job->share, job->nbytes - start));
}

/* Each thread takes the part of a large batch that it will read, or the part of a large result that
 * it wrote and still holds in its cache, with that part's page faults. */
static void copy_in_parallel(char *to, const char *from, size_t nbytes, int max_threads) {
    const int threads = pk_threads_for(max_threads, nbytes / 8.0);
    const uintptr_t distance = (uintptr_t)to - (uintptr_t)from;
    if (threads == 1 || distance < nbytes || -distance < nbytes)
        memmove(to, from, nbytes);
    else
        pk_parallel(threads, threads, copy_share,
                    &(copy_job){to, from, nbytes, (nbytes + threads - 1) / threads});
}

int load_array(const replay_transfer *transfer, void *data, PyObject *given, int threads) {
    PyArrayObject *array = (PyArrayObject *)given;
    if (!PyArray_Check(given) || !has_shape(array, transfer)) {
        PyErr_SetString(PyExc_ValueError, "a replay needs arrays of the shapes that it recorded");
        return -1;
    }
    if (transfer->contiguous && PyArray_DESCR(array) == transfer->dtype &&
        PyArray_IS_C_CONTIGUOUS(array)) {
        copy_in_parallel(data, PyArray_DATA(array), PyArray_NBYTES(array), threads);
        return 0;
    }
    PyObject *view = view_of(transfer, data);
    int status = view ? PyArray_CopyInto((PyArrayObject *)view, array) : -1;
    Py_XDECREF(view);
    return status;
}

int store_array(const replay_transfer *transfer, void *data, PyObject *given, int threads) {
    PyArrayObject *array = (PyArrayObject *)given;
    if (transfer->contiguous) {
        copy_in_parallel(PyArray_DATA(array), data, PyArray_NBYTES(array), threads);
        return 0;
    }
    PyObject *view = view_of(transfer, data);
    int status = view ? PyArray_CopyInto(array, (PyArrayObject *)view) : -1;
    Py_XDECREF(view);
    return status;
}

/* Each of these appends to `to` unless that is NULL, and returns the bytes that it takes. */
static size_t write_bytes(char *to, size_t at, const void *from, size_t nbytes) {
    if (to && nbytes) memcpy(to + at, from, nbytes);
    return nbytes;
}

static size_t write_array(char *to, size_t at, PyArrayObject *array, const char *name,
                          Py_ssize_t name_size) {
    int32_t head[] = {PyArray_TYPE(array), PyArray_ISNOTSWAPPED(array), PyArray_NDIM(array),
                      (int32_t)name_size};
    size_t end = at + write_bytes(to, at, head, sizeof head);
    end += write_bytes(to, end, PyArray_DIMS(array), PyArray_NDIM(array) * sizeof(npy_intp));
    end += write_bytes(to, end, name, name_size < 0 ? 0 : name_size);
    return end - at;
}

/* The signature's size, or -1 if the call has none. */
static Py_ssize_t write_signature(char *to, PyObject *args, PyObject *kwargs) {
    size_t size = 0;
    PyObject *name, *item;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args); i++) {
        if (!PyArray_CheckExact(item = PyTuple_GET_ITEM(args, i))) return -1;
        size += write_array(to, size, (PyArrayObject *)item, NULL, -1);
    }
    for (Py_ssize_t position = 0, length; PyDict_Next(kwargs, &position, &name, &item);) {
        const char *text = PyUnicode_AsUTF8AndSize(name, &length);
        if (!text) PyErr_Clear(); /* a name with a lone surrogate */
        if (!text || !PyArray_CheckExact(item)) return -1;
        size += write_array(to, size, (PyArrayObject *)item, text, length);
    }
    return (Py_ssize_t)size;
}

/* signature(args, kwargs): bytes that are equal for calls that pass NumPy arrays of the same shapes
 * and dtypes under the same names, in the same order. None if an argument is anything else. */
PyObject *call_signature(PyObject *Py_UNUSED(unused), PyObject *const *args, Py_ssize_t count) {
    if (count != 2 || !PyTuple_Check(args[0]) || !PyDict_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected a tuple and a dict");
    Py_ssize_t size = write_signature(NULL, args[0], args[1]);
    if (size < 0) Py_RETURN_NONE;
    PyObject *signature = PyBytes_FromStringAndSize(NULL, size);
    if (signature) write_signature(PyBytes_AS_STRING(signature), args[0], args[1]);
    return signature;
}
