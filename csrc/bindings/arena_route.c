/* What Arena.use needs from inside a library's allocator, which may run without the GIL: the arena
 * of the running context, and where a request was refused. */
#include "arena_shim.h"

#include <stdatomic.h>

enum { KEPT_REFUSALS = 256 };

static PyObject *torch_heap; /* a ContextVar: a Heap, or None */
static PyObject *refusals;   /* a list, oldest first */
static _Atomic uint64_t torch_swaps;

/* ---- The arena of the running context ---- */

/* torch_allocator.cpp declares this too, and keeps one for each thread. */
typedef struct {
    uint64_t thread, context_switches, swaps;
    pa_arena *core;
    void *base;
    size_t capacity;
} torch_route;

static void read_route(torch_route *route) {
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *heap = NULL;
    PyContextVar_Get(torch_heap, NULL, &heap);
    if (heap && heap != Py_None) {
        pa_stats stats;
        route->core = ((Heap *)heap)->core;
        pa_retain(route->core);
        pa_get_stats(route->core, &stats);
        route->base = pa_base(route->core);
        route->capacity = stats.capacity;
    }
    Py_XDECREF(heap);
    PyGILState_Release(gil);
}

/* Returns false if `route` still holds. Otherwise it is filled in anew, and the caller owns a
 * reference to its core. Only this thread writes the fields of its state that are read here, so the
 * GIL is needed only after a change. */
static bool update_route(torch_route *route) {
    PyThreadState *thread = Py_IsInitialized() ? PyGILState_GetThisThreadState() : NULL;
    torch_route now = {0};
    if (thread && thread->context) {
        now.thread = thread->id;
        now.context_switches = thread->context_ver;
        now.swaps = atomic_load_explicit(&torch_swaps, memory_order_relaxed);
    }
    if (now.thread == route->thread && now.context_switches == route->context_switches &&
        now.swaps == route->swaps)
        return false;
    if (now.thread) read_route(&now);
    *route = now;
    return true;
}

static PyObject *set_torch_heap(PyObject *Py_UNUSED(module), PyObject *heap) {
    if (heap != Py_None && !PyObject_TypeCheck(heap, &HeapType))
        return PyErr_Format(PyExc_TypeError, "expected an Arena or None, not %R", heap);
    PyObject *previous;
    if (PyContextVar_Get(torch_heap, Py_None, &previous) < 0) return NULL;
    PyObject *token = PyContextVar_Set(torch_heap, heap);
    if (!token) Py_CLEAR(previous);
    Py_XDECREF(token);
    torch_swaps++;
    return previous;
}

static PyObject *current_context(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *context = PyThreadState_Get()->context;
    return Py_NewRef(context ? context : Py_None);
}

/* ---- Refusals and peaks ---- */

/* A worker process keeps these in a file that its parent reads, so they outlast even SIGKILL. */
typedef struct {
    _Atomic uint64_t peak, refused_bytes;
} figures;

static _Atomic(pa_arena *) published_core;
static figures *published;

/* It is called as a process starts, when no other thread can be writing to the earlier buffer. */
static PyObject *publish(PyObject *Py_UNUSED(module), PyObject *args) {
    static Py_buffer held;
    Py_buffer buffer;
    Heap *heap;
    if (!PyArg_ParseTuple(args, "O!w*", &HeapType, &heap, &buffer)) return NULL;
    if ((size_t)buffer.len < sizeof(figures)) {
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
 * noted here. The caller expects no Python to run, so the collector stays off. */
static void note_refusal(pa_arena *core, size_t nbytes) {
    pa_refusal it;
    pa_stats stats;
    pa_get_refusal(core, &it);
    pa_get_stats(core, &stats);
    if (!stats.refusals || pa_is_closed(core)) return;
    if (core == published_core) published->refused_bytes = nbytes;
    if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return;

    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int collects = PyGC_Disable();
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
    if (collects) PyGC_Enable();
    PyErr_Restore(type, value, traceback);
    PyGILState_Release(gil);
}

static inline void *watched(void *core, size_t nbytes, void *ptr) {
    if (!ptr)
        note_refusal(core, nbytes);
    else if (core == published_core)
        publish_peak(core);
    return ptr;
}

static void *torch_malloc(void *core, size_t nbytes) {
    return watched(core, nbytes, pa_malloc(core, nbytes));
}

static PyDataMemAllocator unwatched; /* the callbacks of arena_hooks.c */

static void *watched_malloc(void *core, size_t nbytes) {
    return watched(core, nbytes, unwatched.malloc(core, nbytes));
}

static void *watched_calloc(void *core, size_t count, size_t size) {
    return watched(core, count * size, unwatched.calloc(core, count, size));
}

static void *watched_realloc(void *core, void *ptr, size_t nbytes) {
    return watched(core, nbytes, unwatched.realloc(core, ptr, nbytes));
}

static PyObject *watch_numpy_handler(PyObject *Py_UNUSED(module), PyObject *capsule) {
    PyDataMem_Handler *handler = PyCapsule_GetPointer(capsule, "mem_handler");
    if (!handler) return NULL;
    if (!unwatched.malloc) unwatched = handler->allocator;
    handler->allocator.malloc = watched_malloc;
    handler->allocator.calloc = watched_calloc;
    handler->allocator.realloc = watched_realloc;
    return Py_NewRef(capsule);
}

static PyMethodDef functions[] = {
    {"set_torch_heap", set_torch_heap, METH_O,
     "Sets PyTorch's arena for the current context, and returns the one before."},
    {"current_context", current_context, METH_NOARGS, "The running Context itself, not a copy."},
    {"publish", publish, METH_VARARGS,
     "Keeps a heap's peak and its latest refused size in the first two uint64 of a buffer."},
    {"watch_numpy_handler", watch_numpy_handler, METH_O,
     "Makes a heap's new NumPy handler note its refusals, and returns it."},
    {0},
};

int route_init(PyObject *module) {
    bool failed = !(torch_heap = PyContextVar_New("torch_heap", NULL)) ||
                  !(refusals = PyList_New(0)) ||
                  PyModule_AddObjectRef(module, "refusals", refusals) < 0 ||
                  PyModule_AddIntConstant(module, "TORCH_MALLOC", (long)(uintptr_t)torch_malloc) ||
                  PyModule_AddIntConstant(module, "UPDATE_ROUTE", (long)(uintptr_t)update_route) ||
                  PyModule_AddFunctions(module, functions) < 0;
    return failed ? -1 : 0;
}
