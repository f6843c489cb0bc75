/* Block and Pin. */
#include "arena_shim.h"

#include <structmember.h>

Block *block_new(Heap *heap, PyObject *label) {
    Block *self = PyObject_New(Block, &BlockType);
    if (!self) return NULL;
    pa_retain(heap->core);
    self->core = heap->core;
    self->label = Py_NewRef(label);
    self->label_number = 0;
    self->on_device = heap->on_device;
    self->block = (pa_block){0};
    self->leased = false;
    self->freed = false;
    return self;
}

static void block_dealloc(Block *self) {
    if (self->leased && !self->freed) pa_drop(self->core, self->block.handle);
    if (!self->leased) pa_abandon(self->core, self->block.handle);
    pa_release(self->core);
    Py_DECREF(self->label);
    PyObject_Free(self);
}

static size_t offset_of(const Block *self) {
    return (uintptr_t)self->block.ptr - (uintptr_t)pa_base(self->core);
}

static bool is_alive(const Block *self) {
    return pa_describe(self->core, self->block.handle, NULL) == PA_OK;
}

static PyObject *block_offset(Block *self, void *Py_UNUSED(closure)) {
    return PyLong_FromSize_t(offset_of(self));
}

static PyObject *block_alive(Block *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(is_alive(self));
}

static PyObject *block_pins(Block *self, void *Py_UNUSED(closure)) {
    pa_info info = {0};
    pa_describe(self->core, self->block.handle, &info);
    return PyLong_FromUnsignedLong(info.pins);
}

static PyObject *block_owner(Block *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(Py_IS_TYPE(self->label, &LabelType) ? ((Label *)self->label)->owner : Py_None);
}

static PyObject *block_repr(Block *self) {
    const char *state = is_alive(self) ? "" : "dead ";
    if (self->label == Py_None)
        return PyUnicode_FromFormat("<%sBlock of %zu bytes at offset %zu>", state,
                                    self->block.nbytes, offset_of(self));
    return PyUnicode_FromFormat("<%sBlock %R of %zu bytes at offset %zu>", state, self->label,
                                self->block.nbytes, offset_of(self));
}

/* Each block_of for a library's array makes a new object, so equality goes by the handle. */
static PyObject *block_compare(Block *self, PyObject *object, int op) {
    if (!Py_IS_TYPE(object, &BlockType) || (op != Py_EQ && op != Py_NE)) Py_RETURN_NOTIMPLEMENTED;
    Block *other = (Block *)object;
    bool same = self->core == other->core && self->block.handle.id == other->block.handle.id;
    return PyBool_FromLong(same == (op == Py_EQ));
}

static Py_hash_t block_hash(Block *self) {
    return (Py_hash_t)self->block.handle.id;
}

static int block_get_buffer(Block *self, Py_buffer *view, int flags) {
    if (self->on_device) {
        view->obj = NULL;
        PyErr_SetString(PyExc_BufferError, "the block is in device memory");
        return -1;
    }
    return PyBuffer_FillInfo(view, (PyObject *)self, self->block.ptr,
                             (Py_ssize_t)self->block.nbytes, 0, flags);
}

static PyMemberDef block_members[] = {
    {"ptr", T_ULONG, offsetof(Block, block.ptr), READONLY, "The address of the first byte."},
    {"nbytes", T_ULONG, offsetof(Block, block.nbytes), READONLY, "The size, after rounding."},
    {"id", T_ULONG, offsetof(Block, block.handle.id), READONLY, "Never repeats in one arena."},
    {"label", T_OBJECT, offsetof(Block, label), READONLY, "The label given at allocation."},
    {"_label_number", T_UINT, offsetof(Block, label_number), READONLY, NULL},
    {"freed", T_BOOL, offsetof(Block, freed), READONLY, "Whether Arena.free has freed it."},
    {0},
};

static PyGetSetDef block_properties[] = {
    {"offset", (getter)block_offset, NULL, "Bytes from the start of the arena.", NULL},
    {"alive", (getter)block_alive, NULL, "False once a free or a reset has killed it.", NULL},
    {"pins", (getter)block_pins, NULL, "The pin count.", NULL},
    {"owner", (getter)block_owner, NULL, "The owner that its Label names, or None.", NULL},
    {0},
};

static PyBufferProcs block_buffer = {.bf_getbuffer = (getbufferproc)block_get_buffer};

PyTypeObject BlockType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "arena.Block",
    .tp_doc = "A handle to a range of an arena. It keeps the arena's memory mapped.",
    .tp_basicsize = sizeof(Block),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = (destructor)block_dealloc,
    .tp_repr = (reprfunc)block_repr,
    .tp_richcompare = (richcmpfunc)block_compare,
    .tp_hash = (hashfunc)block_hash,
    .tp_as_buffer = &block_buffer,
    .tp_members = block_members,
    .tp_getset = block_properties,
};

static void unpin_once(Pin *self) {
    pa_arena *core = self->core;
    if (!core) return;
    self->core = NULL;
    pins_remove(core, self->pin_labels, self->handle, self->label_number, true);
    pa_release(core);
    Py_CLEAR(self->pin_labels);
}

static void pin_dealloc(Pin *self) {
    unpin_once(self);
    PyObject_Free(self);
}

static PyObject *pin_release(Pin *self, PyObject *Py_UNUSED(args)) {
    unpin_once(self);
    Py_RETURN_NONE;
}

static PyObject *pin_enter(PyObject *self, PyObject *Py_UNUSED(args)) {
    return Py_NewRef(self);
}

static PyMethodDef pin_methods[] = {
    {"release", METHOD(pin_release), METH_NOARGS,
     "release($self, /)\n--\n\nUnpins now. Later calls do nothing."},
    {"__enter__", pin_enter, METH_NOARGS, NULL},
    {"__exit__", METHOD(pin_release), METH_VARARGS, NULL},
    {0},
};

static PyMemberDef pin_members[] = {
    {"_block_id", T_ULONG, offsetof(Pin, handle.id), READONLY, NULL},
    {"_label_number", T_UINT, offsetof(Pin, label_number), READONLY, NULL},
    {0},
};

PyTypeObject PinType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "arena.Pin",
    .tp_doc = "One pin on a block, which ends when this object is released or dropped.",
    .tp_basicsize = sizeof(Pin),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = (destructor)pin_dealloc,
    .tp_methods = pin_methods,
    .tp_members = pin_members,
};
