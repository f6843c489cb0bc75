/* From a block to an array, and from an array back to its block. */
#include "arena_shim.h"

enum { MAX_WRAPPERS = 1000 }; /* an object's `base` can lead back to itself */

/* The caller holds the object that owns this address, so no other block can have reused it. */
static PyObject *adopted_block_at(Heap *self, const void *address) {
    pa_block found;
    if (pa_find(self->core, address, &found) != PA_OK) Py_RETURN_NONE;
    Block *block = block_new(self, Py_None);
    if (block) block->block = found;
    return (PyObject *)block;
}

/* One link down the chain of owners. The end of the chain is a Block or None. */
static PyObject *owner_of(Heap *self, PyObject *object) {
    if (PyArray_Check(object)) {
        PyArrayObject *array = (PyArrayObject *)object;
        if (PyArray_CHKFLAGS(array, NPY_ARRAY_OWNDATA))
            return adopted_block_at(self, PyArray_DATA(array));
        return Py_NewRef(PyArray_BASE(array) ? PyArray_BASE(array) : Py_None);
    }
    if (PyLong_Check(object) || PyFloat_Check(object)) Py_RETURN_NONE;

    PyObject *owner = PyObject_CallMethod((PyObject *)self, "_owner_of", "(O)", object);
    if (!owner || !PyLong_Check(owner)) return owner;
    void *address = PyLong_AsVoidPtr(owner);
    Py_DECREF(owner);
    return PyErr_Occurred() ? NULL : adopted_block_at(self, address);
}

PyObject *heap_block_of(Heap *self, PyObject *object) {
    Py_INCREF(object);
    for (int depth = 0; depth < MAX_WRAPPERS && object != Py_None; depth++) {
        if (Py_IS_TYPE(object, &BlockType)) {
            if (((Block *)object)->core == self->core) return object;
            break;
        }
        Py_SETREF(object, owner_of(self, object));
        if (!object) return NULL;
    }
    Py_DECREF(object);
    Py_RETURN_NONE;
}

typedef struct {
    int ndim;
    npy_intp shape[NPY_MAXDIMS], strides[NPY_MAXDIMS];
    npy_intp offset, itemsize;
    bool strided;
} layout;

static int read_dims(PyObject *object, npy_intp *dims) {
    int count = PyArray_IntpFromSequence(object, dims, NPY_MAXDIMS);
    if (count <= NPY_MAXDIMS) return count;
    PyErr_Format(PyExc_ValueError, "view: %d dimensions are more than %d", count, NPY_MAXDIMS);
    return -1;
}

static int read_layout(layout *out, PyObject *shape, PyObject *offset, PyObject *strides) {
    if ((out->ndim = read_dims(shape, out->shape)) < 0) return -1;
    out->offset = offset == Py_None ? 0 : PyNumber_AsSsize_t(offset, NULL);
    if (out->offset == -1 && PyErr_Occurred()) return -1;
    out->strided = strides != Py_None;
    int count = out->strided ? read_dims(strides, out->strides) : out->ndim;
    if (count == out->ndim) return 0;
    if (count >= 0)
        PyErr_Format(PyExc_ValueError, "view: strides %R do not match shape %R", strides, shape);
    return -1;
}

static bool fits(const layout *view, size_t nbytes) {
    if (view->offset < 0 || (size_t)view->offset > nbytes) return false;
    bool empty = false;
    for (int axis = 0; axis < view->ndim; axis++) {
        if (view->shape[axis] < 0) return false;
        empty |= view->shape[axis] == 0;
    }
    if (empty) return true;

    /* The bytes that the view reaches are [low, high), counted from its first element. */
    npy_intp low = 0, high = view->itemsize;
    for (int axis = view->ndim - 1; axis >= 0; axis--) {
        npy_intp stride = view->strided ? view->strides[axis] : high, reach;
        npy_intp *bound = stride < 0 ? &low : &high;
        if (__builtin_mul_overflow(view->shape[axis] - 1, stride, &reach) ||
            __builtin_add_overflow(*bound, reach, bound))
            return false;
    }
    return low >= -view->offset && (size_t)high <= nbytes - (size_t)view->offset;
}

static PyObject *make_array(Heap *self, Block *block, PyArray_Descr *dtype, const layout *view) {
    if (self->on_device) {
        PyObject *shape = PyArray_IntTupleFromIntp(view->ndim, view->shape);
        PyObject *strides = view->strided ? PyArray_IntTupleFromIntp(view->ndim, view->strides)
                                          : Py_NewRef(Py_None);
        return PyObject_CallMethod((PyObject *)self, "_device_view", "NOOnN", shape, dtype, block,
                                   view->offset, strides);
    }
    Py_INCREF(dtype);
    PyObject *array = PyArray_NewFromDescr(
        &PyArray_Type, dtype, view->ndim, view->shape, view->strided ? view->strides : NULL,
        (char *)block->block.ptr + view->offset, NPY_ARRAY_WRITEABLE, NULL);
    if (array && PyArray_SetBaseObject((PyArrayObject *)array, Py_NewRef(block)) < 0)
        Py_CLEAR(array);
    return array;
}

PyObject *heap_view(Heap *self, FAST_ARGS) {
    static const char *const names[] = {"block",        "shape",         "dtype",
                                        "offset_bytes", "strides_bytes", NULL};
    PyObject *values[] = {NULL, NULL, NULL, Py_None, Py_None};
    if (shim_parse("view", names, values, args, nargs, keywords) < 0) return NULL;
    Block *block = (Block *)values[0];
    if (!Py_IS_TYPE(values[0], &BlockType) || block->core != self->core)
        return PyErr_Format(PyExc_TypeError, "view: %R is not a Block of this arena", values[0]);

    layout view;
    PyArray_Descr *dtype;
    if (read_layout(&view, values[1], values[3], values[4]) < 0 ||
        !PyArray_DescrConverter(values[2], &dtype))
        return NULL;
    view.itemsize = PyDataType_ELSIZE(dtype);
    PyObject *array = NULL;
    if (PyDataType_REFCHK(dtype) || view.itemsize == 0)
        PyErr_Format(PyExc_TypeError, "view: %R holds pointers or has no size", dtype);
    else if (!fits(&view, block->block.nbytes))
        PyErr_Format(PyExc_ValueError,
                     "view: shape %R of %S with offset %zd and strides %R does not fit in %R",
                     values[1], dtype, view.offset, values[4], block);
    else
        array = make_array(self, block, dtype, &view);
    Py_DECREF(dtype);
    return array;
}
