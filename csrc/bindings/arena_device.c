/* A slab in device memory. Fills run under the arena's lock, where Python must not, so they call
 * the CUDA driver through addresses that Python looked up beforehand. */
#include "arena_shim.h"

enum { DEVICE_ALIGNMENT = 512 };

typedef struct {
    PyObject *slab; /* keeps the device memory allocated */
    void *context, *stream;
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*memset32)(uintptr_t start, unsigned word, size_t count, void *stream);
} device;

/* A block can die in any thread, and a new thread has no current context. A fill has no caller to
 * report to; the errors that can befall one are sticky, so the next CUDA call raises them. */
static void fill(void *context, void *start, size_t nbytes, uint32_t word) {
    const device *d = context;
    void *popped;
    if (d->push_context(d->context) != 0) return;
    d->memset32((uintptr_t)start, word, nbytes / sizeof word, d->stream);
    d->pop_context(&popped);
}

/* Only Python objects refer to a device arena, so the GIL is held. */
static void destroy(void *context) {
    device *d = context;
    Py_DECREF(d->slab);
    PyMem_RawFree(d);
}

static uintptr_t address_in(PyObject *slab, const char *name) {
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttrString(slab, name);
    uintptr_t address = value ? (uintptr_t)PyLong_AsVoidPtr(value) : 0;
    Py_XDECREF(value);
    return address;
}

int device_configure(pa_config *config, PyObject *slab) {
    device found = {.slab = slab};
    config->slab = (void *)address_in(slab, "ptr");
    found.context = (void *)address_in(slab, "context");
    found.stream = (void *)address_in(slab, "stream");
    found.push_context = (int (*)(void *))address_in(slab, "push_context");
    found.pop_context = (int (*)(void **))address_in(slab, "pop_context");
    found.memset32 = (int (*)(uintptr_t, unsigned, size_t, void *))address_in(slab, "memset32");
    if (PyErr_Occurred()) return -1;

    device *d = PyMem_RawMalloc(sizeof *d);
    if (!d) {
        PyErr_NoMemory();
        return -1;
    }
    *d = found;
    Py_INCREF(slab);
    config->alignment = DEVICE_ALIGNMENT;
    config->context = d;
    config->fill = fill;
    config->destroy = destroy;
    return 0;
}
