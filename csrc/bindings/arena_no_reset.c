/* NoReset, which Arena.no_reset returns. Entering and leaving it run no bytecode, so a
 * KeyboardInterrupt cannot fall in the middle of either. */
#include "arena_shim.h"

typedef struct {
    PyObject_HEAD
    Heap *heap;
    PyObject *error; /* called with no arguments, it makes the exception for a refused reset */
} NoReset;

typedef struct {
    NoReset *scope; /* borrowed: a NoReset removes its entries when it is destroyed */
    unsigned long thread;
} entry;

/* One entry for each `with` that is open now, in any thread and on any arena, oldest first. It is
 * one list so that a forked child can find them all. The GIL guards it. */
static entry *entries;
static Py_ssize_t entry_count, entry_room;

static int add_entry(NoReset *self) {
    if (entry_count == entry_room) {
        Py_ssize_t room = 2 * entry_room + 8;
        entry *grown = PyMem_RawRealloc(entries, (size_t)room * sizeof *grown);
        if (!grown) {
            PyErr_NoMemory();
            return -1;
        }
        entries = grown;
        entry_room = room;
    }
    entries[entry_count++] = (entry){self, PyThread_get_thread_ident()};
    return 0;
}

static void remove_entry_at(Py_ssize_t index) {
    entry_count--;
    for (Py_ssize_t i = index; i < entry_count; i++) entries[i] = entries[i + 1];
}

/* Removes this thread's latest entry. A generator can leave a `with` in another thread than the
 * one that entered it, and then any entry of this object will do. */
static void remove_entry(NoReset *self) {
    unsigned long thread = PyThread_get_thread_ident();
    Py_ssize_t found = -1;
    for (Py_ssize_t i = entry_count; i--;) {
        if (entries[i].scope != self) continue;
        found = i;
        if (entries[i].thread == thread) break;
    }
    if (found >= 0) remove_entry_at(found);
}

int no_reset_check(Heap *heap) {
    for (Py_ssize_t i = entry_count; i--;) {
        if (entries[i].scope->heap != heap) continue;
        PyObject *make_error = Py_NewRef(entries[i].scope->error);
        shim_raise_result(PyObject_CallNoArgs(make_error));
        Py_DECREF(make_error);
        return -1;
    }
    return 0;
}

PyObject *no_reset_after_fork(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    for (Py_ssize_t i = entry_count; i--;)
        if (entries[i].thread != PyThread_get_thread_ident()) remove_entry_at(i);
    Py_RETURN_NONE;
}

static PyObject *no_reset_enter(NoReset *self, PyObject *Py_UNUSED(unused)) {
    return add_entry(self) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *no_reset_exit(NoReset *self, PyObject *const *Py_UNUSED(args),
                               Py_ssize_t Py_UNUSED(nargs)) {
    remove_entry(self);
    Py_RETURN_NONE;
}

static PyObject *no_reset_call(NoReset *self, PyObject *const *args, Py_ssize_t nargs) {
    if (nargs < 1) return PyErr_Format(PyExc_TypeError, "call() is missing the function to call");
    if (add_entry(self) < 0) return NULL;
    PyObject *result = PyObject_Vectorcall(args[0], args + 1, (size_t)nargs - 1, NULL);
    remove_entry(self);
    return result;
}

static PyObject *no_reset_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *heap, *error;
    if (!PyArg_ParseTuple(args, "O!O:no_reset", &HeapType, &heap, &error)) return NULL;
    if (!PyCallable_Check(error))
        return PyErr_Format(PyExc_TypeError,
                            "no_reset: error is an exception class, or a function that returns an "
                            "exception, not %R",
                            error);
    NoReset *self = (NoReset *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->heap = (Heap *)Py_NewRef(heap);
    self->error = Py_NewRef(error);
    return (PyObject *)self;
}

/* There is no tp_clear: the fields never change, so a cycle also runs through a mutable object. */
static int no_reset_traverse(NoReset *self, visitproc visit, void *arg) {
    Py_VISIT(self->heap);
    Py_VISIT(self->error);
    return 0;
}

static void no_reset_dealloc(NoReset *self) {
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = entry_count; i--;)
        if (entries[i].scope == self) remove_entry_at(i);
    Py_DECREF(self->heap);
    Py_DECREF(self->error);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"__enter__", METHOD(no_reset_enter), METH_NOARGS, NULL},
    {"__exit__", METHOD(no_reset_exit), METH_FASTCALL, NULL},
    {"call", METHOD(no_reset_call), METH_FASTCALL,
     "call($self, function, /, *args)\n--\n\n"
     "Returns function(*args), with resets forbidden while it runs. Unlike a `with`, it leaves no\n"
     "bytecode between entering and the call, or between the call and leaving."},
    {0},
};

PyTypeObject NoResetType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "arena._shim.NoReset",
    .tp_doc = "Forbids resets while it is entered. Any threads may enter it, any number of times.",
    .tp_basicsize = sizeof(NoReset),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = no_reset_new,
    .tp_traverse = (traverseproc)no_reset_traverse,
    .tp_dealloc = (destructor)no_reset_dealloc,
    .tp_methods = methods,
};
