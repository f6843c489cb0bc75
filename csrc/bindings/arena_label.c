/* Labels: the numbers by which the core knows them, and Label, a str that names an owner too. */
#include "arena_shim.h"

#include <structmember.h>

/* A loop that makes a new label each step must not grow without end. */
enum { MAX_LABELS = 1 << 18, OVERFLOW_LABEL = 1 };

int label_find(Heap *heap, PyObject *key, uint32_t *id) {
    PyObject *known = PyDict_GetItemWithError(heap->label_ids, key);
    if (!known && PyErr_Occurred()) return -1;
    *id = known ? (uint32_t)PyLong_AsLong(known) : OVERFLOW_LABEL;
    return known || PyList_GET_SIZE(heap->labels) >= MAX_LABELS;
}

int label_add(Heap *heap, PyObject *key, PyObject *label, PyObject *stack, uint32_t *id) {
    *id = (uint32_t)PyList_GET_SIZE(heap->labels);
    PyObject *number = PyLong_FromLong(*id);
    bool failed = !number || PyList_Append(heap->labels, label) < 0 ||
                  (stack && PyDict_SetItem(heap->sites, number, stack) < 0) ||
                  PyDict_SetItem(heap->label_ids, key, number) < 0;
    Py_XDECREF(number);
    return failed ? -1 : 0;
}

int heap_label_id(Heap *heap, PyObject *label, uint32_t *id) {
    *id = 0;
    if (label != Py_None && !PyUnicode_Check(label)) {
        PyErr_Format(PyExc_TypeError, "a label is a str or None, not %s", Py_TYPE(label)->tp_name);
        return -1;
    }
    if (heap->trace) return stack_label_id(heap, label, id);
    int found = label == Py_None ? 1 : label_find(heap, label_key(label), id);
    return found < 0 ? -1 : found ? 0 : label_add(heap, label_key(label), label, NULL, id);
}

static PyObject *label_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"text", "owner", NULL};
    PyObject *text, *owner;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "UU:Label", names, &text, &owner)) return NULL;
    PyObject *str_args = PyTuple_Pack(1, text);
    Label *self = str_args ? (Label *)PyUnicode_Type.tp_new(type, str_args, NULL) : NULL;
    Py_XDECREF(str_args);
    if (!self) return NULL;
    /* Plain strings refer to nothing, so a Label can be part of no cycle. */
    if (!(self->owner = PyUnicode_FromObject(owner)) ||
        !(self->key = Py_BuildValue("(NO)", PyUnicode_FromObject(text), self->owner)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void label_dealloc(Label *self) {
    Py_XDECREF(self->owner);
    Py_XDECREF(self->key);
    PyUnicode_Type.tp_dealloc((PyObject *)self);
}

static PyObject *label_reduce(Label *self, PyObject *Py_UNUSED(unused)) {
    return PyTuple_Pack(2, &LabelType, self->key);
}

static PyMethodDef methods[] = {
    {"__reduce__", METHOD(label_reduce), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"owner", T_OBJECT, offsetof(Label, owner), READONLY, "Who made the block, or took the pin."},
    {0},
};

PyTypeObject LabelType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "arena.Label",
    .tp_doc = "Label(text, owner)\n--\n\n"
              "A label that also names the owner of the blocks and pins that carry it.",
    .tp_basicsize = sizeof(Label),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_base = &PyUnicode_Type,
    .tp_new = label_new,
    .tp_dealloc = (destructor)label_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};
