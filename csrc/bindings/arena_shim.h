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
    PyObject *labels;       /* list: label by number; number 0 is None */
    PyObject *label_ids;    /* dict: number by label_key, or under a trace by that and the stack */
    PyObject *sites;        /* dict: stack by number */
    PyObject *pin_labels;   /* dict: by block id, its pins; see arena_pins.c */
    PyObject *traced_from;  /* the stack that switched the trace on, or NULL */
    PyObject *module_call;  /* the code of the method that calls a tracked module, if any */
    PyObject *module_paths; /* dict: path by the id of a module */
    /* No module is being called in backward. There, what this thread allocates counts for the
     * module whose saved tensor it read last. */
    PyObject *backward_module;
    unsigned long backward_thread;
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
    PyObject *pin_labels; /* the Heap's */
    uint32_t label_number;
} Pin;

typedef struct {
    PyUnicodeObject text;
    PyObject *owner;
    PyObject *key; /* (text, owner) */
} Label;

extern PyTypeObject HeapType, BlockType, PinType, LabelType, NoResetType, HooksType, SavedType;
extern PyTypeObject FillLogType;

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

/* What a library's allocator saves in order to call Python's C API. Its caller may not hold the
 * GIL, and expects no Python code to run. So the garbage collector stays off meanwhile, and any new
 * error is dropped in favour of the one that was pending. */
typedef struct {
    PyGILState_STATE gil;
    PyObject *type, *value, *traceback;
    int collects;
} shim_python_state;

/* Returns false, and does nothing, in a thread that Python does not know. */
bool shim_enter_python(shim_python_state *state);
void shim_leave_python(shim_python_state *state);

/* An object for a block that the caller then fills in. */
Block *block_new(Heap *heap, PyObject *label);

/* The number by which the core knows a label and, under a trace, the stack that is running. */
int heap_label_id(Heap *heap, PyObject *label, uint32_t *id);
/* Gives 1 and the number for `key`, or 0 if label_add has to make one, or -1. */
int label_find(Heap *heap, PyObject *key, uint32_t *id);
int label_add(Heap *heap, PyObject *key, PyObject *label, PyObject *stack, uint32_t *id);
/* The object for a pin that the core has just taken. */
PyObject *heap_pin_object(Heap *heap, pa_handle handle, uint32_t label);
PyObject *heap_block_of(Heap *heap, PyObject *object);
PyObject *heap_view(Heap *heap, FAST_ARGS);
PyObject *heap_numpy_handler(Heap *heap, PyObject *unused);
PyObject *shim_set_numpy_handler(PyObject *module, PyObject *handler);
/* Points `config` at the memory that an arena.devices.Slab describes. */
int slab_configure(pa_config *config, PyObject *slab);

/* Returns 0 if the heap may be reset, and else raises the error of the latest NoReset entered. */
int no_reset_check(Heap *heap);
PyObject *no_reset_after_fork(PyObject *module, PyObject *unused);

/* heap_label_id under a trace. */
int stack_label_id(Heap *heap, PyObject *label, uint32_t *id);
/* Sets `backward_module` to the module of a label. */
int stack_enter_module_of(Heap *heap, uint32_t label);
PyObject *stack_current(PyObject *module, PyObject *unused);
int stack_init(PyObject *module);

int route_init(PyObject *module);
int hooks_init(PyObject *module);

/* Notes a pin that the core has taken. */
int pins_add(PyObject *pin_labels, pa_handle block, uint32_t label, bool is_object);
/* Unpins, and tells the core whose pin remains. */
pa_status pins_remove(pa_arena *core, PyObject *pin_labels, pa_handle block, uint32_t label,
                      bool is_object);

void trace_stop(Heap *heap);
PyObject *heap_get_trace(Heap *heap, void *closure);
int heap_set_trace(Heap *heap, PyObject *value, void *closure);

#endif
