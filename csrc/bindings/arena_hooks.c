/* What other libraries call to allocate. They may run without the GIL, and take it only to note
 * where a request was refused. */
#include "arena_shim.h"

#include <stdatomic.h>

#define HANDLER_CAPSULE "mem_handler"

enum { KEPT_REFUSALS = 256 };

static PyObject *refusals; /* a list, oldest first */

/* A worker process keeps these in a file that its parent reads, so they outlast even SIGKILL.
 * They are the first fields of ProcessStats in arena/cli/worker_stats.py. */
typedef struct {
    _Atomic uint64_t peak, refused_bytes;
} process_stats;

static _Atomic(pa_arena *) published_core;
static process_stats *published;

/* It is called as a process starts, when no other thread can be writing to the earlier buffer. */
static PyObject *publish(PyObject *Py_UNUSED(module), PyObject *args) {
    static Py_buffer held;
    Py_buffer buffer;
    Heap *heap;
    if (!PyArg_ParseTuple(args, "O!w*", &HeapType, &heap, &buffer)) return NULL;
    if ((size_t)buffer.len < sizeof(process_stats)) {
        PyBuffer_Release(&buffer);
        return PyErr_Format(PyExc_ValueError, "publish: the buffer is too small");
    }
    published = buffer.buf;
    published_core = heap->core;
    PyBuffer_Release(&held);
    held = buffer;
    Py_RETURN_NONE;
}

static void publish_peak(pa_arena *core) {
    pa_stats stats;
    pa_get_stats(core, &stats);
    uint64_t peak = published->peak;
    while (peak < stats.live_bytes &&
           !atomic_compare_exchange_weak(&published->peak, &peak, stats.live_bytes)) {
    }
}

/* The library raises an error of its own, whose traceback will lead to the frame and line that are
 * noted here. */
static void note_refusal(pa_arena *core, size_t nbytes) {
    pa_refusal it;
    pa_stats stats;
    pa_get_refusal(core, &it);
    pa_get_stats(core, &stats);
    if (!stats.refusals || pa_is_closed(core)) return;
    if (core == published_core) published->refused_bytes = nbytes;

    shim_python_state state;
    if (!shim_enter_python(&state)) return;
    PyFrameObject *frame = PyEval_GetFrame();
    if (frame) {
        PyObject *note = Py_BuildValue(
            "(NNi)NK(nnnnn)", PyLong_FromVoidPtr(frame), PyFrame_GetCode(frame),
            PyFrame_GetLineNumber(frame), PyLong_FromVoidPtr(core),
            (unsigned long long)stats.refusals, (Py_ssize_t)nbytes, (Py_ssize_t)it.live_bytes,
            (Py_ssize_t)it.retained_bytes, (Py_ssize_t)it.free_bytes, (Py_ssize_t)it.largest_hole);
        if (note && PyList_Append(refusals, note) == 0)
            PyList_SetSlice(refusals, 0, PyList_GET_SIZE(refusals) - KEPT_REFUSALS, NULL);
        Py_XDECREF(note);
    }
    shim_leave_python(&state);
}

static inline void *watched(void *core, size_t nbytes, void *ptr) {
    if (!ptr)
        note_refusal(core, nbytes);
    else if (core == published_core)
        publish_peak(core);
    return ptr;
}

static void *hook_malloc(void *core, size_t nbytes) {
    return watched(core, nbytes, pa_malloc(core, nbytes));
}

static void *numpy_calloc(void *core, size_t count, size_t size) {
    return watched(core, count * size, pa_calloc(core, count, size));
}

static void *numpy_realloc(void *core, void *ptr, size_t nbytes) {
    return watched(core, nbytes, pa_realloc(core, ptr, nbytes));
}

/* NumPy sometimes passes a wrong size, so the core goes by the address alone. */
static void numpy_free(void *core, void *ptr, size_t Py_UNUSED(nbytes)) {
    pa_mfree(core, ptr);
}

/* Each array refers to its handler's capsule, so this runs after the last of them is freed. */
static void destroy_handler(PyObject *capsule) {
    PyDataMem_Handler *handler = PyCapsule_GetPointer(capsule, HANDLER_CAPSULE);
    pa_release(handler->allocator.ctx);
    PyMem_RawFree(handler);
}

PyObject *heap_numpy_handler(Heap *self, PyObject *Py_UNUSED(unused)) {
    if (self->on_device)
        return PyErr_Format(PyExc_ValueError, "NumPy cannot allocate in device memory");
    PyDataMem_Handler *handler = PyMem_RawMalloc(sizeof *handler);
    if (!handler) return PyErr_NoMemory();
    *handler = (PyDataMem_Handler){
        .name = "pinarena",
        .version = 1,
        .allocator = {self->core, hook_malloc, numpy_calloc, numpy_realloc, numpy_free},
    };
    PyObject *capsule = PyCapsule_New(handler, HANDLER_CAPSULE, destroy_handler);
    if (capsule)
        pa_retain(self->core);
    else
        PyMem_RawFree(handler);
    return capsule;
}

PyObject *shim_set_numpy_handler(PyObject *Py_UNUSED(module), PyObject *handler) {
    if (!PyCapsule_IsValid(handler, HANDLER_CAPSULE))
        return PyErr_Format(PyExc_TypeError, "%R is not a NumPy memory handler", handler);
    return PyDataMem_SetHandler(handler);
}

static PyMethodDef functions[] = {
    {"publish", publish, METH_VARARGS,
     "Keeps a heap's peak and its latest refused size in the first two uint64 of a buffer."},
    {0},
};

int hooks_init(PyObject *module) {
    bool failed = !(refusals = PyList_New(0)) ||
                  PyModule_AddObjectRef(module, "refusals", refusals) < 0 ||
                  PyModule_AddIntConstant(module, "TORCH_MALLOC", (long)(uintptr_t)hook_malloc) ||
                  PyModule_AddFunctions(module, functions) < 0;
    return failed ? -1 : 0;
}
