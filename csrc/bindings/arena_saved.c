/* The saved-tensor hooks of Arena.track. They run twice for each tensor that autograd saves, and
 * torch.compile would try to trace them if they were Python. The rest is in arena/tracking. */
#include "arena_shim.h"

#include <structmember.h>

/* What a node keeps in place of a tensor. */
typedef struct {
    PyObject_HEAD
    PyObject *pin; /* or None */
    PyObject *tensor, *version;
    char is_original;
} Saved;

typedef struct {
    PyObject_HEAD
    Heap *heap;
    PyObject *plain;      /* tuple: the types that override nothing */
    PyObject *address_of; /* (tensor) -> where its storage starts, for any tensor */
    PyObject *modified;   /* (saved) -> the error for a tensor that was written */
    PyObject *on_unpack;  /* (hooks, pin) -> True to clear `reports_unpacks` */
    char reports_unpacks;
} Hooks;

static PyObject *label, *is_leaf_name, *detach_name, *version_name, *data_ptr_name;

static void saved_dealloc(Saved *self) {
    Py_XDECREF(self->pin); /* first, or the free of the block would be deferred */
    Py_XDECREF(self->tensor);
    Py_XDECREF(self->version);
    PyObject_Free(self);
}

static bool is_plain(const Hooks *self, PyObject *tensor) {
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(self->plain); i++)
        if (PyTuple_GET_ITEM(self->plain, i) == (PyObject *)Py_TYPE(tensor)) return true;
    return false;
}

/* It takes the reference to `address`, which is NULL after an error. */
static int block_at(Hooks *self, PyObject *address, pa_handle *handle) {
    pa_block block = {0};
    if (address) pa_find(self->heap->core, PyLong_AsVoidPtr(address), &block);
    Py_XDECREF(address);
    *handle = block.handle;
    return PyErr_Occurred() ? -1 : 0;
}

/* The block under a tensor. Its id is 0 if there is none. Most tensors start where it does. */
static int find_block(Hooks *self, PyObject *tensor, pa_handle *handle) {
    if (is_plain(self, tensor)) {
        if (block_at(self, PyObject_CallMethodNoArgs(tensor, data_ptr_name), handle) < 0) {
            if (!PyErr_ExceptionMatches(PyExc_RuntimeError)) return -1;
            PyErr_Clear(); /* a sparse tensor has no address */
        }
        if (handle->id) return 0;
    }
    return block_at(self, PyObject_CallOneArg(self->address_of, tensor), handle);
}

static PyObject *hooks_block_id(Hooks *self, PyObject *tensor) {
    pa_handle handle;
    return find_block(self, tensor, &handle) < 0 ? NULL : PyLong_FromUnsignedLongLong(handle.id);
}

static PyObject *hold(Hooks *self, PyObject *tensor) {
    pa_handle handle;
    uint32_t number;
    if (find_block(self, tensor, &handle) < 0) return NULL;
    if (!handle.id) Py_RETURN_NONE;
    if (heap_label_id(self->heap, label, &number) < 0) return NULL;
    pa_status status = pa_pin(self->heap->core, handle, number);
    if (status == PA_OK) return heap_pin_object(self->heap, handle, number);
    return PyErr_Format(PyExc_RuntimeError, "track: %s", pa_status_text(status));
}

static PyObject *hooks_pack(Hooks *self, PyObject *tensor) {
    /* A backward that raised has skipped its final callback, which resets these two. */
    self->reports_unpacks = true;
    Py_CLEAR(self->heap->backward_module);
    PyObject *is_leaf = PyObject_GetAttr(tensor, is_leaf_name);
    Saved *saved = is_leaf ? PyObject_New(Saved, &SavedType) : NULL;
    if (saved) {
        saved->pin = saved->version = NULL;
        /* A node that kept its own output would form a cycle that no collector sees. */
        saved->is_original = is_leaf == Py_True;
        saved->tensor =
            saved->is_original ? Py_NewRef(tensor) : PyObject_CallMethodNoArgs(tensor, detach_name);
        if (!saved->tensor || !(saved->version = PyObject_GetAttr(tensor, version_name)) ||
            !(saved->pin = hold(self, tensor)))
            Py_CLEAR(saved);
    }
    Py_XDECREF(is_leaf);
    return (PyObject *)saved;
}

static PyObject *hooks_note_unpack(Hooks *self, PyObject *object) {
    if (!Py_IS_TYPE(object, &SavedType)) return PyErr_Format(PyExc_TypeError, "expected a Saved");
    PyObject *pin = ((Saved *)object)->pin;
    if (pin != Py_None && stack_enter_module_of(self->heap, ((Pin *)pin)->label_number) < 0)
        return NULL;
    if (!self->reports_unpacks) Py_RETURN_NONE;
    PyObject *done = PyObject_CallFunctionObjArgs(self->on_unpack, self, pin, NULL);
    self->reports_unpacks = done != Py_True;
    return done;
}

/* PyTorch leaves the check for writes in place to the hooks, when there are any. */
static PyObject *hooks_unpack(Hooks *self, PyObject *object) {
    PyObject *noted = hooks_note_unpack(self, object);
    if (!noted) return NULL;
    Py_DECREF(noted);
    Saved *saved = (Saved *)object;
    PyObject *version = PyObject_GetAttr(saved->tensor, version_name);
    int same = version ? PyObject_RichCompareBool(version, saved->version, Py_EQ) : -1;
    Py_XDECREF(version);
    if (same == 0) return shim_raise_result(PyObject_CallOneArg(self->modified, object));
    return same < 0 ? NULL : Py_NewRef(saved->tensor);
}

static int intern_names(void) {
    bool made = (is_leaf_name = PyUnicode_InternFromString("is_leaf")) &&
                (detach_name = PyUnicode_InternFromString("detach")) &&
                (version_name = PyUnicode_InternFromString("_version")) &&
                (data_ptr_name = PyUnicode_InternFromString("data_ptr")) &&
                (label = PyUnicode_InternFromString("autograd"));
    return made ? 0 : -1;
}

static PyObject *hooks_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *heap, *plain, *address_of, *modified, *on_unpack;
    if (!PyArg_ParseTuple(args, "O!O!OOO:Hooks", &HeapType, &heap, &PyTuple_Type, &plain,
                          &address_of, &modified, &on_unpack) ||
        (!label && intern_names() < 0))
        return NULL;
    Hooks *self = (Hooks *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->heap = (Heap *)Py_NewRef(heap);
    self->plain = Py_NewRef(plain);
    self->address_of = Py_NewRef(address_of);
    self->modified = Py_NewRef(modified);
    self->on_unpack = Py_NewRef(on_unpack);
    self->reports_unpacks = true;
    return (PyObject *)self;
}

static void hooks_dealloc(Hooks *self) {
    Py_DECREF(self->heap);
    Py_DECREF(self->plain);
    Py_DECREF(self->address_of);
    Py_DECREF(self->modified);
    Py_DECREF(self->on_unpack);
    Py_TYPE(self)->tp_free(self);
}

static PyMemberDef saved_members[] = {
    {"pin", T_OBJECT, offsetof(Saved, pin), READONLY, "None for a tensor outside the arena."},
    {"tensor", T_OBJECT, offsetof(Saved, tensor), READONLY, NULL},
    {"version", T_OBJECT, offsetof(Saved, version), READONLY, "The tensor's when it was saved."},
    {"is_original", T_BOOL, offsetof(Saved, is_original), READONLY, "It was not detached."},
    {0},
};

PyTypeObject SavedType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "arena._shim.Saved",
    .tp_doc = "A tensor that autograd has saved. Its pin ends when autograd lets go of this.",
    .tp_basicsize = sizeof(Saved),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .tp_dealloc = (destructor)saved_dealloc,
    .tp_members = saved_members,
};

static PyMethodDef hooks_methods[] = {
    {"pack", METHOD(hooks_pack), METH_O, NULL},
    {"unpack", METHOD(hooks_unpack), METH_O, NULL},
    {"note_unpack", METHOD(hooks_note_unpack), METH_O,
     "Does the accounting of unpack, and no more."},
    {"block_id", METHOD(hooks_block_id), METH_O, "The id of a tensor's block, or 0."},
    {0},
};

static PyMemberDef hooks_members[] = {
    {"heap", T_OBJECT, offsetof(Hooks, heap), READONLY, NULL},
    {"reports_unpacks", T_BOOL, offsetof(Hooks, reports_unpacks), 0,
     "Whether the next unpack calls on_unpack."},
    {0},
};

PyTypeObject HooksType = {
    .ob_base = {PyObject_HEAD_INIT(NULL) 0},
    .tp_name = "arena._shim.Hooks",
    .tp_doc = "Hooks(heap, plain, address_of, modified, on_unpack)",
    .tp_basicsize = sizeof(Hooks),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = hooks_new,
    .tp_dealloc = (destructor)hooks_dealloc,
    .tp_methods = hooks_methods,
    .tp_members = hooks_members,
};
