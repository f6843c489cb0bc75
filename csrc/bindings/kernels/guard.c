/* The base of graph.core.guard.Guard. It is C so that no Ctrl-C can fall between entering a pass
 * and the code that leaves it, and because a small model's whole pass takes microseconds. */
#include "binding.h"

#include <structmember.h>

typedef struct {
    PyObject_HEAD
    PyObject *arena, *without_resets, *saved_sets;
    unsigned long caller; /* the thread that is inside a pass, or 0 */
} guard;

static PyObject *s_recordings;

/* Unpins everything at once, and then calls Python's `_release` until no signal interrupts it. */
static void clean_up(guard *self) {
    PyObject *type, *value, *traceback, *done;
    PyErr_Fetch(&type, &value, &traceback);
    hold_interrupts();
    PyDict_Clear(self->saved_sets);
    while (!(done = PyObject_CallMethod((PyObject *)self, "_release", NULL))) {
        const bool interrupted = !PyErr_ExceptionMatches(PyExc_Exception);
        Py_XDECREF(type); /* the new error takes the first one's place */
        Py_XDECREF(value);
        Py_XDECREF(traceback);
        PyErr_Fetch(&type, &value, &traceback);
        if (!interrupted) break;
    }
    Py_XDECREF(done);
    PyErr_Restore(type, value, traceback);
}

static PyObject *run_pass(guard *self, PyObject *const *args, Py_ssize_t count) {
    PyObject *recordings = PyObject_GetAttr(self->arena, s_recordings);
    int recorded = recordings ? PyObject_IsTrue(recordings) : -1;
    Py_XDECREF(recordings);
    if (recorded < 0) return NULL;
    PyObject *runner = recorded ? PyObject_GetAttrString((PyObject *)self, "_run_recorded")
                                : Py_NewRef(self->without_resets);
    PyObject *result = runner ? PyObject_Vectorcall(runner, args, count, NULL) : NULL;
    Py_XDECREF(runner);
    return result;
}

static PyObject *guard_run(guard *self, PyObject *const *args, Py_ssize_t count) {
    if (self->caller) return PyObject_CallMethod((PyObject *)self, "_refuse", NULL);
    self->caller = PyThread_get_thread_ident();
    PyObject *result = run_pass(self, args, count);
    if (!result) clean_up(self);
    self->caller = 0;
    return result;
}

/* Guard(arena, the `call` of its no_reset, the dict of saved sets) */
static PyObject *guard_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *arena, *without_resets, *saved_sets;
    if (!PyArg_ParseTuple(args, "OOO!", &arena, &without_resets, &PyDict_Type, &saved_sets))
        return NULL;
    if (!s_recordings && !(s_recordings = PyUnicode_InternFromString("recordings"))) return NULL;
    guard *self = (guard *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->arena = Py_NewRef(arena);
    self->without_resets = Py_NewRef(without_resets);
    self->saved_sets = Py_NewRef(saved_sets);
    return (PyObject *)self;
}

static int guard_traverse(guard *self, visitproc visit, void *arg) {
    Py_VISIT(self->arena);
    Py_VISIT(self->without_resets);
    Py_VISIT(self->saved_sets);
    return 0;
}

static void guard_dealloc(guard *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->arena);
    Py_XDECREF(self->without_resets);
    Py_XDECREF(self->saved_sets);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"run", AS_METHOD(guard_run), METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyMemberDef members[] = {
    {"caller", T_ULONG, offsetof(guard, caller), 0, NULL},
    {"without_resets", T_OBJECT, offsetof(guard, without_resets), READONLY, NULL},
    {0},
};

PyTypeObject guard_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "graph.engines._kernels.Guard",
    .tp_basicsize = sizeof(guard),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE,
    .tp_new = guard_new,
    .tp_dealloc = (destructor)guard_dealloc,
    .tp_traverse = (traverseproc)guard_traverse,
    .tp_methods = methods,
    .tp_members = members,
};
