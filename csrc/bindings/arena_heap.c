/* Heap, the base class of Arena: the calls that make blocks and pins. */
#include "arena_shim.h"

#include <structmember.h>

/* A size too large for the machine becomes one that no arena can serve. */
static int size_from(const char *function, PyObject *object, size_t *nbytes) {
    Py_ssize_t size = PyNumber_AsSsize_t(object, NULL);
    if (size < 0 && !PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "%s: the size %S is negative", function, object);
    *nbytes = (size_t)size;
    return size < 0 ? -1 : 0;
}

static PyObject *allocate(Heap *self, const char *function, unsigned options, bool leased,
                          FAST_ARGS) {
    static const char *const names[] = {"nbytes", "label", NULL};
    PyObject *values[] = {NULL, Py_None};
    size_t nbytes;
    uint32_t label;
    if (shim_parse(function, names, values, args, nargs, keywords) < 0 ||
        size_from(function, values[0], &nbytes) < 0 || heap_label_id(self, values[1], &label) < 0)
        return NULL;
    Block *block = block_new(self, values[1]);
    if (!block) return NULL;
    pa_status status = pa_alloc(self->core, nbytes, options, label, &block->block);
    if (status == PA_OK) {
        block->leased = leased;
        block->label_number = label;
        return (PyObject *)block;
    }
    Py_DECREF(block);
    if (status == PA_EXHAUSTED) return shim_raise(self, "_exhausted", values[0]);
    return PyErr_Format(status == PA_CLOSED ? PyExc_RuntimeError : PyExc_MemoryError, "%s: %s",
                        function, pa_status_text(status));
}

static PyObject *heap_alloc(Heap *self, FAST_ARGS) {
    return allocate(self, "alloc", 0, false, args, nargs, keywords);
}

static PyObject *heap_alloc_zeroed(Heap *self, FAST_ARGS) {
    return allocate(self, "zeros", PA_ZEROED, false, args, nargs, keywords);
}

static PyObject *heap_lease(Heap *self, FAST_ARGS) {
    return allocate(self, "lease", 0, true, args, nargs, keywords);
}

static PyObject *heap_adopt(Heap *self, FAST_ARGS) {
    return allocate(self, "adopt", PA_ADOPTED, true, args, nargs, keywords);
}

/* Pins the block behind the argument `x`. Returns 1 and its handle, 0 if there is none, or -1. */
static int pin_argument(Heap *self, const char *function, pa_handle *handle, uint32_t *label,
                        FAST_ARGS) {
    static const char *const names[] = {"x", "label", NULL};
    PyObject *values[] = {NULL, Py_None};
    if (shim_parse(function, names, values, args, nargs, keywords) < 0 ||
        heap_label_id(self, values[1], label) < 0)
        return -1;
    PyObject *block = heap_block_of(self, values[0]);
    if (!block) return -1;
    int pinned = 0;
    if (block != Py_None) {
        *handle = ((Block *)block)->block.handle;
        pa_status status = pa_pin(self->core, *handle, *label);
        pinned = status == PA_OK ? 1 : -1;
        if (status == PA_STALE)
            shim_raise(self, "_stale", block);
        else if (status != PA_OK)
            PyErr_Format(PyExc_OverflowError, "%s: %R has too many pins", function, block);
    }
    Py_DECREF(block);
    return pinned;
}

static PyObject *heap_pin(Heap *self, FAST_ARGS) {
    pa_handle handle;
    uint32_t label;
    int pinned = pin_argument(self, "pin", &handle, &label, args, nargs, keywords);
    if (pinned > 0 && pins_add(self->pin_labels, handle, label, false) < 0) {
        pa_unpin(self->core, handle);
        return NULL;
    }
    return pinned < 0 ? NULL : PyBool_FromLong(pinned);
}

PyObject *heap_pin_object(Heap *self, pa_handle handle, uint32_t label) {
    Pin *pin = PyObject_New(Pin, &PinType);
    if (!pin) {
        pa_unpin(self->core, handle);
        return NULL;
    }
    pa_retain(self->core);
    pin->core = self->core;
    pin->handle = handle;
    pin->label_number = label;
    pin->pin_labels = Py_NewRef(self->pin_labels);
    if (pins_add(pin->pin_labels, handle, label, true) < 0) Py_CLEAR(pin);
    return (PyObject *)pin;
}

static PyObject *heap_hold(Heap *self, FAST_ARGS) {
    pa_handle handle;
    uint32_t label;
    int pinned = pin_argument(self, "hold", &handle, &label, args, nargs, keywords);
    if (pinned <= 0) return pinned < 0 ? NULL : Py_NewRef(Py_None);
    return heap_pin_object(self, handle, label);
}

static Block *own_block(Heap *self, PyObject *object) {
    if (Py_IS_TYPE(object, &BlockType) && ((Block *)object)->core == self->core)
        return (Block *)object;
    PyErr_SetString(PyExc_TypeError, "expected a Block of this arena");
    return NULL;
}

static PyObject *heap_free(Heap *self, PyObject *object) {
    Block *block = own_block(self, object);
    if (!block) return NULL;
    /* Only the object remembers whether a dead block was freed or killed by a reset. */
    if (block->freed && pa_describe(self->core, block->block.handle, NULL) == PA_STALE)
        return PyLong_FromLong(PA_DOUBLE_FREE);
    pa_status status = pa_free(self->core, block->block.handle);
    if (status == PA_OK) block->freed = true;
    return PyLong_FromLong(status);
}

static PyObject *heap_unpin(Heap *self, PyObject *object) {
    Block *block = own_block(self, object);
    if (!block) return NULL;
    return PyLong_FromLong(
        pins_remove(self->core, self->pin_labels, block->block.handle, 0, false));
}

/* It keeps the GIL, so that no thread can enter no_reset between the check and the reset. */
static PyObject *heap_reset(Heap *self, PyObject *retain) {
    if (no_reset_check(self) < 0) return NULL;
    pa_reset(self->core, retain == Py_True);
    Py_RETURN_NONE;
}

static PyObject *heap_epoch(Heap *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(pa_epoch(self->core));
}

static PyObject *heap_get_poison(Heap *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(pa_poisons(self->core));
}

static int heap_set_poison(Heap *self, PyObject *value, void *Py_UNUSED(closure)) {
    int on = value ? PyObject_IsTrue(value) : 0;
    if (on < 0) return -1;
    pa_set_poison(self->core, on);
    return 0;
}

static void heap_dealloc(Heap *self) {
    trace_stop(self);
    if (self->core) pa_retire(self->core);
    pa_release(self->core);
    Py_XDECREF(self->labels);
    Py_XDECREF(self->label_ids);
    Py_XDECREF(self->sites);
    Py_XDECREF(self->pin_labels);
    Py_XDECREF(self->traced_from);
    Py_XDECREF(self->module_call);
    Py_XDECREF(self->module_paths);
    Py_XDECREF(self->backward_module);
    Py_TYPE(self)->tp_free(self);
}

/* Heap(capacity, slab): a capacity of 0 takes the default. `slab` is an arena.devices.Slab. */
static PyObject *heap_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *capacity, *slab;
    pa_config config = {0};
    if (!PyArg_ParseTuple(args, "OO", &capacity, &slab) ||
        size_from("Arena", capacity, &config.capacity) < 0)
        return NULL;
    Heap *self = (Heap *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    if (!(self->labels = Py_BuildValue("[Os]", Py_None, "(too many labels)")) ||
        !(self->label_ids = PyDict_New()) || !(self->sites = PyDict_New()) ||
        !(self->pin_labels = PyDict_New()) || !(self->module_paths = PyDict_New()) ||
        slab_configure(&config, slab) < 0) {
        Py_DECREF(self);
        return NULL;
    }
    self->on_device = config.fill != NULL;
    pa_status status = pa_create(&config, &self->core);
    if (status == PA_OK) return (PyObject *)self;
    if (config.destroy) config.destroy(config.context);
    Py_DECREF(self);
    return PyErr_Format(status == PA_INVALID ? PyExc_ValueError : PyExc_MemoryError, "Arena: %s",
                        pa_status_text(status));
}

#define FAST (METH_FASTCALL | METH_KEYWORDS)

static PyMethodDef methods[] = {
    {"alloc", METHOD(heap_alloc), FAST,
     "alloc($self, /, nbytes, label=None)\n--\n\n"
     "A step block, which lives until free or reset."},
    {"lease", METHOD(heap_lease), FAST,
     "lease($self, /, nbytes, label=None)\n--\n\n"
     "A step block that is also freed when the Block is dropped."},
    {"adopt", METHOD(heap_adopt), FAST,
     "adopt($self, /, nbytes, label=None)\n--\n\n"
     "A block that no reset touches, and that is freed when the Block is dropped."},
    {"pin", METHOD(heap_pin), FAST,
     "pin($self, /, x, label=None)\n--\n\n"
     "Adds a pin to the block behind x. Returns False if x is not this arena's."},
    {"hold", METHOD(heap_hold), FAST,
     "hold($self, /, x, label=None)\n--\n\n"
     "Pins x until the returned Pin is dropped. Returns None if x is not this arena's."},
    {"view", METHOD(heap_view), FAST,
     "view($self, /, block, shape, dtype, offset_bytes=0, strides_bytes=None)\n--\n\n"
     "An array over a block, which keeps the Block object alive."},
    {"block_of", METHOD(heap_block_of), METH_O,
     "block_of($self, x, /)\n--\n\n"
     "The block of this arena, alive or dead, behind an array or a view; else None."},
    {"_alloc_zeroed", METHOD(heap_alloc_zeroed), FAST, NULL},
    {"_free", METHOD(heap_free), METH_O, NULL},
    {"_unpin", METHOD(heap_unpin), METH_O, NULL},
    {"_reset", METHOD(heap_reset), METH_O, NULL},
    {"_numpy_handler", METHOD(heap_numpy_handler), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"_address", T_ULONG, offsetof(Heap, core), READONLY, "The pa_arena pointer."},
    {"_labels", T_OBJECT, offsetof(Heap, labels), READONLY, "Labels by number."},
    {"_sites", T_OBJECT, offsetof(Heap, sites), READONLY, "Stacks by label number."},
    {"_pin_labels", T_OBJECT, offsetof(Heap, pin_labels), READONLY, "Pins by block id."},
    {"_traced_from", T_OBJECT, offsetof(Heap, traced_from), READONLY, "Who started the trace."},
    {"_module_call", T_OBJECT, offsetof(Heap, module_call), 0, "The code that calls a module."},
    {"_backward_module", T_OBJECT, offsetof(Heap, backward_module), 0, "A path, or None."},
    {"_module_paths", T_OBJECT, offsetof(Heap, module_paths), READONLY, "Paths by module id."},
    {0},
};

static PyGetSetDef properties[] = {
    {"epoch", (getter)heap_epoch, NULL, "The number of resets so far.", NULL},
    {"poison", (getter)heap_get_poison, (setter)heap_set_poison,
     "Whether dead and uninitialised bytes are filled with NaN.", NULL},
    {"trace", (getter)heap_get_trace, (setter)heap_set_trace,
     "Whether new blocks and pins note their call stacks.", NULL},
    {0},
};

PyTypeObject HeapType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "arena._shim.Heap",
    .tp_basicsize = sizeof(Heap),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = heap_new,
    .tp_dealloc = (destructor)heap_dealloc,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = properties,
};
