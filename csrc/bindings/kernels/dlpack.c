/* NumPy views of another library's tensors: of one, or of all those in a call's arguments. */
#include "dlpack.h"

enum { DLPACK_MAJOR = 1, DLPACK_CPU = 1, MAX_DEPTH = 16 };
enum { DLPACK_INT, DLPACK_UINT, DLPACK_FLOAT, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 };

/* The start of DLPackExchangeAPI. */
typedef struct {
    uint32_t major, minor;
    void *older, *allocate, *to_managed, *from_managed;
    dlpack_reader read;
} exchange_api;

dlpack_reader dlpack_reader_of(PyTypeObject *type) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("__dlpack_c_exchange_api__"))) return NULL;
    PyObject *capsule = PyObject_GetAttr((PyObject *)type, name);
    const exchange_api *api = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    if (api && api->major == DLPACK_MAJOR && api->read) return api->read;
    if (api) PyErr_Format(PyExc_TypeError, "%s has no reader of DLPack 1", type->tp_name);
    return NULL;
}

static int numpy_type_of(const dlpack_tensor *t) {
    static const int types[][4] = {
        [DLPACK_INT] = {NPY_INT8, NPY_INT16, NPY_INT32, NPY_INT64},
        [DLPACK_UINT] = {NPY_UINT8, NPY_UINT16, NPY_UINT32, NPY_UINT64},
        [DLPACK_FLOAT] = {NPY_NOTYPE, NPY_FLOAT16, NPY_FLOAT32, NPY_FLOAT64},
    };
    if (t->lanes != 1) return NPY_NOTYPE;
    if (t->code == DLPACK_BOOL && t->bits == 8) return NPY_BOOL;
    if (t->code == DLPACK_BFLOAT && t->bits == 16)
        return numpy_dtype(PK_BF16) ? numpy_dtype(PK_BF16)->type_num : NPY_NOTYPE;
    for (int width = 0; t->code <= DLPACK_FLOAT && width < 4; width++)
        if (t->bits == 8 << width) return types[t->code][width];
    return NPY_NOTYPE;
}

static PyObject *view_of(PyObject *tensor, dlpack_tensor t) {
    if (t.device_type != DLPACK_CPU || t.rank > NPY_MAXDIMS)
        return PyErr_Format(PyExc_TypeError, "NumPy cannot view a tensor of this device or rank");
    npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    bool empty = false;
    for (int axis = 0; axis < t.rank; axis++) {
        empty |= !(shape[axis] = t.shape[axis]);
        if (t.strides) strides[axis] = t.strides[axis] * (t.bits / 8);
    }
    const int type = numpy_type_of(&t); /* it may run Python, after which t.shape may be stale */
    if (type == NPY_NOTYPE && PyErr_Occurred()) return NULL;
    if (type == NPY_NOTYPE)
        return PyErr_Format(PyExc_TypeError, "NumPy cannot view a tensor of this dtype");
    if (empty) return PyArray_SimpleNew(t.rank, shape, type);
    if (!t.data) return PyErr_Format(PyExc_TypeError, "the tensor has no memory");
    PyObject *array = PyArray_New(&PyArray_Type, t.rank, shape, type, t.strides ? strides : NULL,
                                  (char *)t.data + t.byte_offset, 0, NPY_ARRAY_WRITEABLE, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(tensor)) < 0)
        Py_CLEAR(array);
    return array;
}

/* view(tensor): an array over its memory, which keeps the tensor alive. */
PyObject *dlpack_view(PyObject *Py_UNUSED(module), PyObject *tensor) {
    dlpack_reader read = dlpack_reader_of(Py_TYPE(tensor));
    dlpack_tensor t;
    return read && read(tensor, &t) >= 0 ? view_of(tensor, t) : NULL;
}

typedef struct {
    PyTypeObject *tensor_type;
    dlpack_reader read;
    PyObject *flag, *key, *arrays;
} call_walk;

/* Each of these returns 1, or 0 for an argument that it does not know, or -1 with an exception. */
static int append_new(PyObject *list, PyObject *item) {
    int status = item ? PyList_Append(list, item) : -1;
    Py_XDECREF(item);
    return status < 0 ? -1 : 1;
}

static int require_false(PyObject *answer) {
    int status = answer ? answer == Py_False : -1;
    Py_XDECREF(answer);
    return status;
}

/* NumPy cannot view a tensor on another device, so the tensor itself joins the arrays. */
static int add_device_tensor(call_walk *walk, PyObject *tensor, const dlpack_tensor *t) {
    if (t->rank > NPY_MAXDIMS) return 0;
    /* The first number is no type of NumPy's, so this is never the key of an array. */
    npy_intp spec[5 + NPY_MAXDIMS] = {-1, t->device_type, t->device_id, t->code, t->bits};
    int64_t dense = 1;
    for (int axis = t->rank - 1; axis >= 0; axis--) {
        if (t->strides && t->shape[axis] > 1 && t->strides[axis] != dense) return 0;
        dense *= spec[5 + axis] = t->shape[axis];
    }
    if (PyList_Append(walk->arrays, tensor) < 0) return -1;
    return append_new(walk->key,
                      PyBytes_FromStringAndSize((char *)spec, (5 + t->rank) * sizeof *spec));
}

static int add_tensor(call_walk *walk, PyObject *tensor) {
    /* DLPack cannot express PyTorch's lazy negation, and would give values of the wrong sign. */
    static PyObject *is_neg;
    if (!is_neg && !(is_neg = PyUnicode_InternFromString("is_neg"))) return -1;
    int status = require_false(PyObject_GetAttr(tensor, walk->flag));
    if (status == 1) status = require_false(PyObject_CallMethodNoArgs(tensor, is_neg));
    if (status != 1) return status;
    dlpack_tensor t;
    const bool readable = walk->read(tensor, &t) >= 0;
    if (readable && t.device_type != DLPACK_CPU) return add_device_tensor(walk, tensor, &t);
    PyArrayObject *array = readable ? (PyArrayObject *)view_of(tensor, t) : NULL;
    if (!array) {
        PyErr_Clear();
        return 0;
    }
    if (append_new(walk->arrays, (PyObject *)array) < 0) return -1;
    if (!PyArray_IS_C_CONTIGUOUS(array)) return 0;
    npy_intp spec[1 + NPY_MAXDIMS];
    spec[0] = PyArray_TYPE(array);
    const int rank = PyArray_NDIM(array);
    for (int axis = 0; axis < rank; axis++) spec[1 + axis] = PyArray_DIM(array, axis);
    return append_new(walk->key,
                      PyBytes_FromStringAndSize((char *)spec, (1 + rank) * sizeof *spec));
}

static int add_float(call_walk *walk, PyObject *number) {
    PyObject *array = PyArray_SimpleNew(0, NULL, NPY_FLOAT64);
    if (array) *(double *)PyArray_DATA((PyArrayObject *)array) = PyFloat_AS_DOUBLE(number);
    return append_new(walk->arrays, array);
}

static int add_item(call_walk *walk, PyObject *item, int depth) {
    PyTypeObject *type = Py_TYPE(item);
    if (type == walk->tensor_type) return add_tensor(walk, item);
    if (PyList_Append(walk->key, (PyObject *)type) < 0) return -1;
    if (type == &PyFloat_Type) return add_float(walk, item);
    if (item == Py_None || type == &PyBool_Type || type == &PyLong_Type || type == &PyUnicode_Type)
        return PyList_Append(walk->key, item) < 0 ? -1 : 1;
    /* A named tuple has nothing but its items. Any other subclass may have attributes too. */
    const bool tuple = PyTuple_Check(item) && !type->tp_dictoffset;
    if (depth == MAX_DEPTH || !(tuple || type == &PyList_Type || type == &PyDict_Type)) return 0;
    int status = 1;
    if (type == &PyDict_Type) {
        PyObject *name, *value;
        for (Py_ssize_t at = 0; status == 1 && PyDict_Next(item, &at, &name, &value);) {
            if (!PyUnicode_CheckExact(name)) return 0;
            status = PyList_Append(walk->key, name) < 0 ? -1 : add_item(walk, value, depth + 1);
        }
    } else {
        for (Py_ssize_t i = 0; status == 1 && i < PySequence_Fast_GET_SIZE(item); i++)
            status = add_item(walk, PySequence_Fast_GET_ITEM(item, i), depth + 1);
    }
    return status == 1 && PyList_Append(walk->key, Py_Ellipsis) < 0 ? -1 : status;
}

/* arguments(tensor type, flag, args, kwargs): a key that is equal for calls that differ only in the
 * values of their tensors and floats, and a list of an array for each of those, depth first. A
 * tensor that is not on the CPU is in that list itself.
 *
 * It knows contiguous tensors of exactly that type whose attribute `flag` is False, floats, ints,
 * bools, text and None, in tuples, lists and dicts. For a call with anything else it gives None. */
PyObject *dlpack_arguments(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count) {
    if (count != 4 || !PyType_Check(args[0]))
        return PyErr_Format(PyExc_TypeError, "expected a type, a name and a call's arguments");
    call_walk walk = {.tensor_type = (PyTypeObject *)args[0], .flag = args[1]};
    int status = -1;
    if ((walk.read = dlpack_reader_of(walk.tensor_type)) && (walk.key = PyList_New(0)) &&
        (walk.arrays = PyList_New(0)))
        status = add_item(&walk, args[2], 0);
    if (status == 1) status = add_item(&walk, args[3], 0);
    PyObject *key = status == 1 ? PyList_AsTuple(walk.key) : NULL;
    PyObject *result = key ? PyTuple_Pack(2, key, walk.arrays) : NULL;
    Py_XDECREF(key);
    Py_XDECREF(walk.key);
    Py_XDECREF(walk.arrays);
    return status == 0 ? Py_NewRef(Py_None) : result;
}
