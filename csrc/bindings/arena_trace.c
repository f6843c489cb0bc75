/* trace=True: the line behind each block and pin. The core knows only label numbers, so a label
 * gets another number for each line that uses it. */
#include "arena_shim.h"

PyObject *trace_hidden_paths;

/* Compares backwards: the paths of one installation differ at their ends. */
static bool starts_with(PyObject *path, PyObject *prefix) {
    if (!PyUnicode_Check(prefix) || PyUnicode_GET_LENGTH(prefix) > PyUnicode_GET_LENGTH(path))
        return false;
    for (Py_ssize_t i = PyUnicode_GET_LENGTH(prefix); i--;)
        if (PyUnicode_READ_CHAR(path, i) != PyUnicode_READ_CHAR(prefix, i)) return false;
    return true;
}

/* Borrowed: the frame keeps its code alive. */
static PyObject *file_of(PyFrameObject *frame) {
    PyCodeObject *code = PyFrame_GetCode(frame);
    Py_DECREF(code);
    return code->co_filename;
}

static bool is_hidden(PyFrameObject *frame) {
    PyObject *file = file_of(frame);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(trace_hidden_paths); i++)
        if (starts_with(file, PyList_GET_ITEM(trace_hidden_paths, i))) return true;
    return false;
}

PyObject *trace_key(PyObject *key) {
    PyFrameObject *innermost = PyEval_GetFrame();
    if (!innermost) return Py_NewRef(key);
    PyFrameObject *frame = (PyFrameObject *)Py_NewRef(innermost);
    while (frame && is_hidden(frame)) Py_SETREF(frame, PyFrame_GetBack(frame));
    /* In a library's own thread every frame is hidden, so name the innermost. */
    PyFrameObject *named = frame ? frame : innermost;
    PyObject *line = PyErr_Occurred() ? NULL : PyLong_FromLong(PyFrame_GetLineNumber(named));
    PyObject *traced = line ? PyTuple_Pack(3, file_of(named), line, key) : NULL;
    Py_XDECREF(line);
    Py_XDECREF(frame);
    return traced;
}

/* ---- The core keeps one pin label for each block. A trace keeps them all. ---- */

int trace_pin(PyObject *standing, pa_handle block, uint32_t label, bool is_object) {
    PyObject *id = PyLong_FromUnsignedLongLong(block.id), *none_yet = PyList_New(0);
    PyObject *entry = Py_BuildValue("(IO)", label, is_object ? Py_True : Py_False);
    PyObject *pins = id && none_yet && entry ? PyDict_SetDefault(standing, id, none_yet) : NULL;
    int status = pins ? PyList_Append(pins, entry) : -1;
    Py_XDECREF(id);
    Py_XDECREF(none_yet);
    Py_XDECREF(entry);
    return status;
}

/* A Pin object removes its own entry. `unpin` removes the latest entry that `pin` made. */
static Py_ssize_t entry_to_remove(PyObject *pins, uint32_t label, bool is_object) {
    Py_ssize_t i = PyList_GET_SIZE(pins);
    while (i--) {
        PyObject *entry = PyList_GET_ITEM(pins, i);
        if ((PyTuple_GET_ITEM(entry, 1) == Py_True) != is_object) continue;
        if (!is_object || PyLong_AsUnsignedLong(PyTuple_GET_ITEM(entry, 0)) == label) break;
    }
    return i;
}

/* It runs in destructors too, so it raises nothing and leaves a pending exception as it is. */
void trace_unpin(PyObject *standing, pa_handle block, uint32_t label, bool is_object) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *id = PyLong_FromUnsignedLongLong(block.id);
    PyObject *pins = id ? PyDict_GetItemWithError(standing, id) : NULL;
    Py_ssize_t i = pins ? entry_to_remove(pins, label, is_object) : -1;
    if (i >= 0) {
        if (PyList_GET_SIZE(pins) == 1)
            PyDict_DelItem(standing, id);
        else
            PyList_SetSlice(pins, i, i + 1, NULL);
    }
    Py_XDECREF(id);
    PyErr_Restore(type, value, traceback);
}

/* ---- Blocks that libraries allocate ---- */

/* The core may outlive its Heap, so the labeller looks the Heap up here, under the GIL. */
static Heap *traced_heaps;

/* PyTorch allocates with the GIL released, and NumPy sometimes does. The caller expects no Python
 * to run, so the collector stays off, and a failure only costs the block its line. */
static uint32_t label_running_line(pa_arena *core) {
    if (!Py_IsInitialized() || !PyGILState_GetThisThreadState()) return 0;
    PyGILState_STATE gil = PyGILState_Ensure();
    Heap *heap = traced_heaps;
    while (heap && heap->core != core) heap = heap->next_traced;
    uint32_t label = 0;
    if (heap) {
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        int collects = PyGC_Disable();
        if (heap_label_id(heap, Py_None, &label) < 0) label = 0;
        if (collects) PyGC_Enable();
        PyErr_Restore(type, value, traceback);
    }
    PyGILState_Release(gil);
    return label;
}

void trace_stop(Heap *self) {
    if (!self->trace) return;
    Heap **link = &traced_heaps;
    while (*link != self) link = &(*link)->next_traced;
    *link = self->next_traced;
    self->trace = false;
    pa_set_labeller(self->core, NULL);
    PyDict_Clear(self->standing);
}

static int trace_start(Heap *self) {
    PyObject *done = PyObject_CallMethod((PyObject *)self, "_before_trace", NULL);
    if (!done) return -1;
    Py_DECREF(done);
    if (self->trace) return 0;
    self->trace = true;
    self->next_traced = traced_heaps;
    traced_heaps = self;
    pa_set_labeller(self->core, label_running_line);
    return 0;
}

PyObject *heap_get_trace(Heap *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->trace);
}

int heap_set_trace(Heap *self, PyObject *value, void *Py_UNUSED(closure)) {
    int on = value ? PyObject_IsTrue(value) : 0;
    if (on == 0) trace_stop(self);
    return on > 0 ? trace_start(self) : on;
}
