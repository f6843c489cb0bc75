/* What other libraries call to allocate. No callback uses Python: they may run without the GIL. */
#include "arena_shim.h"

#define HANDLER_CAPSULE "mem_handler"

static void *numpy_malloc(void *core, size_t nbytes) {
    return pa_malloc(core, nbytes);
}

static void *numpy_calloc(void *core, size_t count, size_t size) {
    return pa_calloc(core, count, size);
}

static void *numpy_realloc(void *core, void *ptr, size_t nbytes) {
    return pa_realloc(core, ptr, nbytes);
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
        .allocator = {self->core, numpy_malloc, numpy_calloc, numpy_realloc, numpy_free},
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
