/* The wrapper that graph.core.transaction puts around a method. It is C so that no bytecode, and so
 * no Ctrl-C, lies between it and its caller. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *function;
    PyObject *calls; /* dict: by thread, the list [transaction, owner, *queues] of its call */
    PyObject *wait;  /* None, or called with that list if other threads have one too */
    PyObject *dict;
} transaction;

enum { FIRST_QUEUE = 2 };

/* Takes the call off the record, and wakes the threads that wait for it. */
static void leave(transaction *self, PyObject *thread, PyObject *call) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyDict_DelItem(self->calls, thread) < 0) PyErr_Clear(); /* an interrupt left it removed */
    for (Py_ssize_t i = FIRST_QUEUE; i < PyList_GET_SIZE(call); i++) {
        PyObject *done = PyObject_CallMethod(PyList_GET_ITEM(call, i), "put", "O", Py_None);
        if (!done) PyErr_WriteUnraisable((PyObject *)self);
        Py_XDECREF(done);
    }
    PyErr_Restore(type, value, traceback);
}

static int wait_for_turn(transaction *self, PyObject *call) {
    if (self->wait == Py_None || PyDict_GET_SIZE(self->calls) == 1) return 0;
    PyObject *done = PyObject_CallOneArg(self->wait, call);
    Py_XDECREF(done);
    return done ? 0 : -1;
}

static PyObject *run_outermost(transaction *self, PyObject *thread, PyObject *const *args,
                               size_t nargsf, PyObject *names) {
    PyObject *call = PyList_New(FIRST_QUEUE), *result = NULL;
    if (!call) return NULL;
    PyList_SET_ITEM(call, 0, Py_NewRef(self));
    PyList_SET_ITEM(call, 1, Py_NewRef(PyVectorcall_NARGS(nargsf) ? args[0] : Py_None));
    if (PyDict_SetItem(self->calls, thread, call) == 0) {
        interrupts_enter_call();
        if (wait_for_turn(self, call) == 0)
            result = PyObject_Vectorcall(self->function, args, nargsf, names);
        leave(self, thread, call);
        interrupts_leave_call();
    }
    Py_DECREF(call);
    return result;
}

static PyObject *transaction_call(transaction *self, PyObject *const *args, size_t nargsf,
                                  PyObject *names) {
    PyObject *thread = PyLong_FromUnsignedLong(PyThread_get_thread_ident()), *result = NULL;
    int nested = thread ? PyDict_Contains(self->calls, thread) : -1;
    if (nested > 0)
        result = PyObject_Vectorcall(self->function, args, nargsf, names);
    else if (nested == 0)
        result = run_outermost(self, thread, args, nargsf, names);
    Py_XDECREF(thread);
    return result;
}

static PyObject *transaction_get(PyObject *self, PyObject *owner, PyObject *Py_UNUSED(type)) {
    return owner && owner != Py_None ? PyMethod_New(self, owner) : Py_NewRef(self);
}

/* Transaction(function, calls, wait) */
static PyObject *transaction_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *function, *calls, *wait;
    if (!PyArg_ParseTuple(args, "OO!O", &function, &PyDict_Type, &calls, &wait)) return NULL;
    transaction *self = (transaction *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->vectorcall = (vectorcallfunc)transaction_call;
    self->function = Py_NewRef(function);
    self->calls = Py_NewRef(calls);
    self->wait = Py_NewRef(wait);
    return (PyObject *)self;
}

static int transaction_traverse(transaction *self, visitproc visit, void *arg) {
    Py_VISIT(self->function);
    Py_VISIT(self->calls);
    Py_VISIT(self->wait);
    Py_VISIT(self->dict);
    return 0;
}

static void transaction_dealloc(transaction *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->function);
    Py_XDECREF(self->calls);
    Py_XDECREF(self->wait);
    Py_XDECREF(self->dict);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *transaction_begin_commit(PyObject *Py_UNUSED(unused), PyObject *Py_UNUSED(args)) {
    return begin_commit() < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *transaction_uninterrupted(PyObject *Py_UNUSED(unused), PyObject *args) {
    PyObject *function, *argument;
    if (!PyArg_ParseTuple(args, "OO", &function, &argument)) return NULL;
    return call_uninterrupted(function, argument);
}

static PyMethodDef methods[] = {
    {"uninterrupted", transaction_uninterrupted, METH_VARARGS | METH_STATIC, NULL},
    {"begin_commit", transaction_begin_commit, METH_NOARGS | METH_STATIC, NULL},
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef fields[] = {
    {"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict, NULL, NULL},
    {0},
};

PyTypeObject transaction_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "graph.engines._kernels.Transaction",
    .tp_basicsize = sizeof(transaction),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(transaction, vectorcall),
    .tp_dictoffset = offsetof(transaction, dict),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = transaction_get,
    .tp_new = transaction_new,
    .tp_dealloc = (destructor)transaction_dealloc,
    .tp_traverse = (traverseproc)transaction_traverse,
    .tp_methods = methods,
    .tp_getset = fields,
};
