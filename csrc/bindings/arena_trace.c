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

PyObject *trace_key(PyObject *label) {
    PyFrameObject *innermost = PyEval_GetFrame();
    if (!innermost) return Py_NewRef(label);
    PyFrameObject *frame = (PyFrameObject *)Py_NewRef(innermost);
    while (frame && is_hidden(frame)) Py_SETREF(frame, PyFrame_GetBack(frame));
    /* A library's own thread has no line of the user's. */
    PyFrameObject *named = frame ? frame : innermost;
    PyObject *line = PyErr_Occurred() ? NULL : PyLong_FromLong(PyFrame_GetLineNumber(named));
    PyObject *key = line ? PyTuple_Pack(3, file_of(named), line, label) : NULL;
    Py_XDECREF(line);
    Py_XDECREF(frame);
    return key;
}

/* ---- The core keeps one pin label for each block. A trace keeps them all. ---- */

int trace_pin(PyObject *standing, pa_handle block, uint32_t label, bool token) {
    PyObject *id = PyLong_FromUnsignedLongLong(block.id), *none_yet = PyList_New(0);
    PyObject *entry = Py_BuildValue("(IO)", label, token ? Py_True : Py_False);
    PyObject *pins = id && none_yet && entry ? PyDict_SetDefault(standing, id, none_yet) : NULL;
    int status = pins ? PyList_Append(pins, entry) : -1;
    Py_XDECREF(id);
    Py_XDECREF(none_yet);
    Py_XDECREF(entry);
    return status;
}

/* A token takes off its own entry. `unpin` takes off the latest that `pin` made. */
static Py_ssize_t entry_to_remove(PyObject *pins, uint32_t label, bool token) {
    Py_ssize_t i = PyList_GET_SIZE(pins);
    while (i--) {
        PyObject *entry = PyList_GET_ITEM(pins, i);
        if ((PyTuple_GET_ITEM(entry, 1) == Py_True) != token) continue;
        if (!token || PyLong_AsUnsignedLong(PyTuple_GET_ITEM(entry, 0)) == label) break;
    }
    return i;
}

/* It runs in destructors too, so it raises nothing and leaves a pending exception as it is. */
void trace_unpin(PyObject *standing, pa_handle block, uint32_t label, bool token) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *id = PyLong_FromUnsignedLongLong(block.id);
    PyObject *pins = id ? PyDict_GetItemWithError(standing, id) : NULL;
    Py_ssize_t i = pins ? entry_to_remove(pins, label, token) : -1;
    if (i >= 0) {
        if (PyList_GET_SIZE(pins) == 1)
            PyDict_DelItem(standing, id);
        else
            PyList_SetSlice(pins, i, i + 1, NULL);
    }
    Py_XDECREF(id);
    PyErr_Restore(type, value, traceback);
}

PyObject *heap_get_trace(Heap *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->trace);
}

int heap_set_trace(Heap *self, PyObject *value, void *Py_UNUSED(closure)) {
    int on = value ? PyObject_IsTrue(value) : 0;
    if (on < 0) return -1;
    if (on) {
        PyObject *done = PyObject_CallMethod((PyObject *)self, "_before_trace", NULL);
        if (!done) return -1;
        Py_DECREF(done);
    } else {
        PyDict_Clear(self->standing);
    }
    self->trace = on;
    return 0;
}
