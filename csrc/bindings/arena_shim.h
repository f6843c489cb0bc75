/* arena._shim: the part of the binding that cffi cannot give. Blocks and pins are C types, so that
 * no bytecode, and so no KeyboardInterrupt, comes between the core's change and the object that
 * records it; and NumPy's handler must be set with the GIL held. */
#ifndef ARENA_SHIM_H
#define ARENA_SHIM_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL arena_shim_numpy_api
#ifndef ARENA_SHIM_IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "pinarena.h"

/* The base class of Arena. */
typedef struct Heap {
    PyObject_HEAD
    pa_arena *core;
    bool on_device, trace;
    struct Heap *next_traced;
    PyObject *labels;    /* list: label by number; number 0 is None */
    PyObject *label_ids; /* dict: number by label_key, or by trace_key */
    PyObject *sites;     /* dict: trace_key by number */
    PyObject *standing;  /* dict: by block id, its traced pins as (label number, is a Pin) */
} Heap;

/* Blocks and pins refer to the core and not to the Heap, so they can be part of no cycle. */
typedef struct {
    PyObject_HEAD
    pa_arena *core;
    pa_block block;
    PyObject *label;
    uint32_t label_number;
    bool on_device;
    bool leased; /* dropping this object frees the block */
    char freed;  /* Arena.free has been called on it */
} Block;

typedef struct {
    PyObject_HEAD
    pa_arena *core; /* NULL once released */
    pa_handle handle;
    PyObject *standing; /* the Heap's, if the pin is traced */
    uint32_t label_number;
} Pin;

typedef struct {
    PyUnicodeObject text;
    PyObject *owner;
    PyObject *key; /* (text, owner) */
} Label;

extern PyTypeObject HeapType, BlockType, PinType, LabelType, NoResetType;

/* What tells a label from all others. As a str, a Label equals any other with the same text. */
static inline PyObject *label_key(PyObject *label) {
    return Py_IS_TYPE(label, &LabelType) ? ((Label *)label)->key : label;
}

#define FAST_ARGS PyObject *const *args, Py_ssize_t nargs, PyObject *keywords
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Sorts a call's arguments into `values`, in the order of the NULL-terminated `names`. Those not
 * given keep their value; one that is then NULL is missing. */
int shim_parse(const char *function, const char *const *names, PyObject **values, FAST_ARGS);
/* Raises the exception that a call returned, and takes its reference; if the call failed, that
 * error stands. Gives NULL. */
PyObject *shim_raise_result(PyObject *error);
/* Raises the exception that the Python method `method(argument)` returns. Gives NULL. */
PyObject *shim_raise(Heap *heap, const char *method, PyObject *argument);

/* An object for a block that the caller then fills in. */
Block *block_new(Heap *heap, PyObject *label);

/* The number by which the core knows a label and, under a trace, the line that is running. */
int heap_label_id(Heap *heap, PyObject *label, uint32_t *id);
PyObject *heap_block_of(Heap *heap, PyObject *object);
PyObject *heap_view(Heap *heap, FAST_ARGS);
PyObject *heap_numpy_handler(Heap *heap, PyObject *unused);
PyObject *shim_set_numpy_handler(PyObject *module, PyObject *handler);
/* Points `config` at the memory that an arena.devices.Slab describes. */
int slab_configure(pa_config *config, PyObject *slab);
void cuda_fill(void *context, void *start, size_t nbytes, uint32_t word);

/* Returns 0 if the heap may be reset, and else raises the error of the latest NoReset entered. */
int no_reset_check(Heap *heap);
PyObject *no_reset_after_fork(PyObject *module, PyObject *unused);

extern PyObject *trace_hidden_paths; /* list: prefixes of the files that a trace passes over */
/* (file, line, key) for the user's line that is running; `key` itself if there is none. */
PyObject *trace_key(PyObject *key);
int trace_pin(PyObject *standing, pa_handle block, uint32_t label, bool is_object);
void trace_unpin(PyObject *standing, pa_handle block, uint32_t label, bool is_object);
void trace_stop(Heap *heap);
PyObject *heap_get_trace(Heap *heap, void *closure);
int heap_set_trace(Heap *heap, PyObject *value, void *closure);

#endif
