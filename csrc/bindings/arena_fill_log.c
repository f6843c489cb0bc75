/* The `fill` of a slab whose device takes commands only from Python. Fills run under the arena's
 * lock, where Python must not, so they wait in a log for the device's next submission. */
#include "arena_shim.h"

#include <pthread.h>

typedef struct {
    uint64_t number; /* of the fills before it */
    uint64_t start, nbytes, word;
} entry;

typedef struct {
    PyObject ob_base;
    pthread_mutex_t lock;
    entry *entries;
    size_t length, room;
    uint64_t total;
    bool lost; /* a fill found no memory for its entry */
} FillLog;

static void log_fill(void *context, void *start, size_t nbytes, uint32_t word) {
    FillLog *self = context;
    pthread_mutex_lock(&self->lock);
    if (self->length == self->room) {
        const size_t room = 2 * self->room + 64;
        entry *grown = realloc(self->entries, room * sizeof *grown);
        if (grown) self->entries = grown, self->room = room;
    }
    if (self->length < self->room)
        self->entries[self->length++] = (entry){self->total++, (uintptr_t)start, nbytes, word};
    else
        self->lost = true;
    pthread_mutex_unlock(&self->lock);
}

static PyObject *log_new(PyTypeObject *type, PyObject *Py_UNUSED(args), PyObject *Py_UNUSED(keys)) {
    FillLog *self = (FillLog *)type->tp_alloc(type, 0);
    if (self) pthread_mutex_init(&self->lock, NULL);
    return (PyObject *)self;
}

static void log_dealloc(FillLog *self) {
    pthread_mutex_destroy(&self->lock);
    free(self->entries);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *log_take(FillLog *self, PyObject *Py_UNUSED(unused)) {
    pthread_mutex_lock(&self->lock);
    const bool lost = self->lost;
    const Py_ssize_t nbytes = (Py_ssize_t)(self->length * sizeof(entry));
    /* Making bytes starts no collection, which could free a block and so come back to this lock. */
    PyObject *taken = lost ? NULL : PyBytes_FromStringAndSize((const char *)self->entries, nbytes);
    if (taken) self->length = 0;
    self->lost = false;
    pthread_mutex_unlock(&self->lock);
    if (lost) PyErr_SetString(PyExc_MemoryError, "Arena: the host had no memory to queue a fill");
    return taken;
}

static PyObject *log_total(FillLog *self, void *Py_UNUSED(closure)) {
    pthread_mutex_lock(&self->lock);
    const uint64_t total = self->total;
    pthread_mutex_unlock(&self->lock);
    return PyLong_FromUnsignedLongLong(total);
}

static PyObject *log_hook(FillLog *self, void *Py_UNUSED(closure)) {
    return Py_BuildValue("(NN)", PyLong_FromSize_t((uintptr_t)log_fill), PyLong_FromVoidPtr(self));
}

static PyMethodDef methods[] = {
    {"take", METHOD(log_take), METH_NOARGS,
     "Empties the log. Each fill is four uint64: its number, start, size and word."},
    {0},
};

static PyGetSetDef properties[] = {
    {"total", (getter)log_total, NULL, "How many fills it has ever been given.", NULL},
    {"hook", (getter)log_hook, NULL, "The `fill` and `fill_context` of a Slab.", NULL},
    {0},
};

PyTypeObject FillLogType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "arena._shim.FillLog",
    .tp_basicsize = sizeof(FillLog),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_doc = "Fills that wait for their device.",
    .tp_new = log_new,
    .tp_dealloc = (destructor)log_dealloc,
    .tp_methods = methods,
    .tp_getset = properties,
};
