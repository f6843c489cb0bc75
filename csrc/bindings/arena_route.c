/* The arena of the running context, as PyTorch's allocator finds it without the GIL. */
#include "arena_shim.h"

#include <stdatomic.h>

static PyObject *torch_heap; /* a ContextVar: a Heap, or None */
static _Atomic uint64_t torch_swaps;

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

static PyMethodDef functions[] = {
    {"set_torch_heap", set_torch_heap, METH_O,
     "Sets PyTorch's arena for the current context, and returns the one before."},
    {"current_context", current_context, METH_NOARGS, "The running Context itself, not a copy."},
    {0},
};

int route_init(PyObject *module) {
    bool failed = !(torch_heap = PyContextVar_New("torch_heap", NULL)) ||
                  PyModule_AddIntConstant(module, "UPDATE_ROUTE", (long)(uintptr_t)update_route) ||
                  PyModule_AddFunctions(module, functions) < 0;
    return failed ? -1 : 0;
}
