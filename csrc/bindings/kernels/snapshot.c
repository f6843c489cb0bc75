/* Remembers facts about Python objects, and finds the first that no longer holds. It is C because a
 * small model has a hundred of them, and its whole step takes microseconds. Objects are compared by
 * identity. graph/torch/step/snapshot.py says what each kind of fact is. */
#include "dlpack.h"

typedef enum { ENTRY, ATTRIBUTE, CONTENTS, RESULT, MEMORY } fact_kind;

/* Its objects are borrowed from the snapshot's `kept`. */
typedef struct {
    fact_kind kind;
    bool in_dict;
    PyObject *object, *key;
    PyObject *seen; /* the value, or NULL if absent; a tuple of the contents; a layout as bytes */
    dlpack_reader read;
    const PyGetSetDef *getter; /* of an attribute that a type defines in C, or NULL */
    uint64_t version;          /* of its dict when it was last found to hold, or 0 */
} fact;

typedef struct {
    PyVarObject ob_base;
    PyObject *kept; /* a tuple of what each fact has seen, and then of the facts as given */
    fact facts[];
} snapshot;

/* A number that changes with any change to the fact's dict, or 0 if there is none. Python has no
 * such number from 3.12 on, and there every fact is looked at each time. */
static uint64_t version_of(const fact *it) {
#if PY_VERSION_HEX < 0x030C0000
    if (it->in_dict) return ((PyDictObject *)it->object)->ma_version_tag;
#endif
    (void)it;
    return 0;
}

/* The keys and values of a dict in turn, or the items of a list. */
static PyObject *contents_of(PyObject *object) {
    if (PyList_Check(object)) return PyList_AsTuple(object);
    PyObject *contents = PyTuple_New(2 * PyDict_GET_SIZE(object)), *key, *value;
    for (Py_ssize_t at = 0, i = 0; contents && PyDict_Next(object, &at, &key, &value);) {
        PyTuple_SET_ITEM(contents, i++, Py_NewRef(key));
        PyTuple_SET_ITEM(contents, i++, Py_NewRef(value));
    }
    return contents;
}

static bool has_contents(PyObject *object, PyObject *seen) {
    const Py_ssize_t length = PyTuple_GET_SIZE(seen);
    if (PyList_Check(object)) {
        if (PyList_GET_SIZE(object) != length) return false;
        for (Py_ssize_t i = 0; i < length; i++)
            if (PyList_GET_ITEM(object, i) != PyTuple_GET_ITEM(seen, i)) return false;
        return true;
    }
    if (2 * PyDict_GET_SIZE(object) != length) return false;
    PyObject *key, *value;
    for (Py_ssize_t at = 0, i = 0; i < length && PyDict_Next(object, &at, &key, &value); i += 2)
        if (key != PyTuple_GET_ITEM(seen, i) || value != PyTuple_GET_ITEM(seen, i + 1))
            return false;
    return true;
}

enum { LAYOUT_WORDS = 3 + 2 * NPY_MAXDIMS };

/* Writes the address, device, dtype, shape and strides, and returns their bytes. A tensor that
 * DLPack cannot describe, such as a sparse one, has none. */
static size_t write_layout(const fact *it, int64_t *to) {
    dlpack_tensor t;
    if (it->read(it->object, &t) < 0 || t.rank > NPY_MAXDIMS) {
        PyErr_Clear();
        return 0;
    }
    int64_t *next = to;
    *next++ = (int64_t)((uintptr_t)t.data + t.byte_offset);
    *next++ = t.device_type;
    *next++ = t.code << 8 | t.bits;
    for (int axis = 0; axis < t.rank; axis++) {
        *next++ = t.shape[axis];
        *next++ = t.strides ? t.strides[axis] : 0;
    }
    return (size_t)(next - to) * sizeof *to;
}

static const PyGetSetDef *getter_of(PyObject *object, PyObject *name) {
    PyObject *found = PyObject_GetAttr((PyObject *)Py_TYPE(object), name);
    const bool in_c = found && Py_IS_TYPE(found, &PyGetSetDescr_Type) &&
                      PyObject_TypeCheck(object, PyDescr_TYPE(found));
    const PyGetSetDef *def = in_c ? ((PyGetSetDescrObject *)found)->d_getset : NULL;
    Py_XDECREF(found);
    PyErr_Clear();
    return def && def->get ? def : NULL;
}

static PyObject *ask(const fact *it) {
    if (it->getter) return it->getter->get(it->object, it->getter->closure);
    return it->kind == RESULT ? PyObject_CallNoArgs(it->object)
                              : PyObject_GetAttr(it->object, it->key);
}

/* 1 or 0, or -1 with an exception. */
static int holds(const fact *it) {
    switch (it->kind) {
    case ENTRY: {
        PyObject *value = PyDict_GetItemWithError(it->object, it->key);
        return !value && PyErr_Occurred() ? -1 : value == it->seen;
    }
    case ATTRIBUTE:
    case RESULT: {
        PyObject *value = ask(it);
        const int same = value ? value == it->seen : -1;
        Py_XDECREF(value);
        return same;
    }
    case CONTENTS: return has_contents(it->object, it->seen);
    default: {
        int64_t layout[LAYOUT_WORDS];
        const size_t nbytes = write_layout(it, layout);
        return (Py_ssize_t)nbytes == PyBytes_GET_SIZE(it->seen) &&
               !memcmp(layout, PyBytes_AS_STRING(it->seen), nbytes);
    }
    }
}

/* What the fact is about, as it is now: a new reference, or NULL if it is absent or on an error. */
static PyObject *observe(fact *it) {
    if (it->kind == ATTRIBUTE) it->getter = getter_of(it->object, it->key);
    if (it->kind == ATTRIBUTE || it->kind == RESULT) return ask(it);
    if (it->kind == ENTRY && PyDict_Check(it->object))
        return Py_XNewRef(PyDict_GetItemWithError(it->object, it->key));
    if (it->kind == CONTENTS && (PyDict_Check(it->object) || PyList_Check(it->object)))
        return contents_of(it->object);
    if (it->kind != MEMORY)
        return PyErr_Format(PyExc_TypeError, "no such fact about a %s",
                            Py_TYPE(it->object)->tp_name);
    if (!(it->read = dlpack_reader_of(Py_TYPE(it->object)))) return NULL;
    int64_t layout[LAYOUT_WORDS];
    const size_t nbytes = write_layout(it, layout);
    return PyBytes_FromStringAndSize((char *)layout, (Py_ssize_t)nbytes);
}

/* Snapshot(a tuple of (kind, object, key, anything)) */
static PyObject *snapshot_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *given, *rest;
    if (!PyArg_ParseTuple(args, "O!", &PyTuple_Type, &given)) return NULL;
    const Py_ssize_t count = PyTuple_GET_SIZE(given);
    snapshot *self = (snapshot *)type->tp_alloc(type, count);
    if (!self || !(self->kept = PyTuple_New(count + 1))) goto failed;
    PyTuple_SET_ITEM(self->kept, count, Py_NewRef(given));
    for (Py_ssize_t i = 0; i < count; i++) {
        fact *it = &self->facts[i];
        int kind;
        if (!PyArg_ParseTuple(PyTuple_GET_ITEM(given, i), "iOOO", &kind, &it->object, &it->key,
                              &rest))
            goto failed;
        it->kind = (fact_kind)kind;
        it->in_dict = (kind == ENTRY || kind == CONTENTS) && PyDict_Check(it->object);
        if (!(it->seen = observe(it)) && PyErr_Occurred()) goto failed;
        PyTuple_SET_ITEM(self->kept, i, it->seen ? it->seen : Py_NewRef(Py_None));
    }
    return (PyObject *)self;
failed:
    Py_XDECREF(self);
    return NULL;
}

/* broken(): the first fact that no longer holds, as it was given, or None. */
static PyObject *snapshot_broken(snapshot *self, PyObject *Py_UNUSED(unused)) {
    for (Py_ssize_t i = 0; i < Py_SIZE(self); i++) {
        fact *it = &self->facts[i];
        const uint64_t version = version_of(it);
        if (version && version == it->version) continue;
        const int status = holds(it);
        if (status < 0) return NULL;
        if (status) it->version = version;
        if (!status)
            return Py_NewRef(PyTuple_GET_ITEM(PyTuple_GET_ITEM(self->kept, Py_SIZE(self)), i));
    }
    Py_RETURN_NONE;
}

static int snapshot_traverse(snapshot *self, visitproc visit, void *arg) {
    Py_VISIT(self->kept);
    return 0;
}

static void snapshot_dealloc(snapshot *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->kept);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"broken", (PyCFunction)snapshot_broken, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject snapshot_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "graph.engines._kernels.Snapshot",
    .tp_basicsize = sizeof(snapshot),
    .tp_itemsize = sizeof(fact),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = snapshot_new,
    .tp_dealloc = (destructor)snapshot_dealloc,
    .tp_traverse = (traverseproc)snapshot_traverse,
    .tp_methods = methods,
};
