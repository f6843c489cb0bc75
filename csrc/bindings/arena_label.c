/* Label: a str that also names the owner of the blocks and pins that carry it. */
#include "arena_shim.h"

#include <structmember.h>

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
