/* Turns an arena.devices.Slab into the core's configuration. */
#include "arena_shim.h"

typedef struct {
    PyObject *slab; /* keeps the memory allocated, and `context` valid */
    void *context;
    void (*fill)(void *context, void *start, size_t nbytes, uint32_t word);
    size_t (*commit)(void *context, size_t nbytes);
} device_slab;

static void fill(void *context, void *start, size_t nbytes, uint32_t word) {
    const device_slab *device = context;
    device->fill(device->context, start, nbytes, word);
}

static size_t commit(void *context, size_t nbytes) {
    const device_slab *device = context;
    return device->commit(device->context, nbytes);
}

/* Only Python objects refer to an arena on a device, so the GIL is held. */
static void destroy(void *context) {
    device_slab *device = context;
    Py_DECREF(device->slab);
    PyMem_RawFree(device);
}

static uintptr_t field(PyObject *slab, const char *name) {
    PyObject *value = PyErr_Occurred() ? NULL : PyObject_GetAttrString(slab, name);
    uintptr_t number = value ? (uintptr_t)PyLong_AsVoidPtr(value) : 0;
    Py_XDECREF(value);
    return number;
}

int slab_configure(pa_config *config, PyObject *slab) {
    device_slab found = {.slab = slab};
    config->slab = (void *)field(slab, "ptr");
    config->alignment = field(slab, "alignment");
    found.context = (void *)field(slab, "fill_context");
    found.fill = (void (*)(void *, void *, size_t, uint32_t))field(slab, "fill");
    found.commit = (size_t (*)(void *, size_t))field(slab, "commit");
    if (PyErr_Occurred()) return -1;
    if (!config->slab != !found.fill) {
        PyErr_SetString(PyExc_ValueError, "Arena: a Slab has both `ptr` and `fill`, or neither");
        return -1;
    }
    if (!config->slab) return 0;

    device_slab *device = PyMem_RawMalloc(sizeof *device);
    if (!device) {
        PyErr_NoMemory();
        return -1;
    }
    *device = found;
    Py_INCREF(slab);
    config->context = device;
    config->fill = fill;
    config->commit = found.commit ? commit : NULL;
    config->destroy = destroy;
    return 0;
}
