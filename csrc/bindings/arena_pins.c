/* Who holds each pin. The core keeps one pin label for a block. The dict `pin_labels` keeps them
 * all, as a list for each block id. An entry is twice a label's number, plus 1 for a Pin object. */
#include "arena_shim.h"

int pins_add(PyObject *pin_labels, pa_handle block, uint32_t label, bool is_object) {
    PyObject *id = PyLong_FromUnsignedLongLong(block.id), *none_yet = PyList_New(0);
    PyObject *entry = PyLong_FromLong(2L * label + is_object);
    PyObject *pins = id && none_yet && entry ? PyDict_SetDefault(pin_labels, id, none_yet) : NULL;
    int status = pins ? PyList_Append(pins, entry) : -1;
    Py_XDECREF(id);
    Py_XDECREF(none_yet);
    Py_XDECREF(entry);
    return status;
}

static long entry_at(PyObject *pins, Py_ssize_t index) {
    return PyLong_AsLong(PyList_GET_ITEM(pins, index));
}

/* A Pin object removes its own entry. `unpin` removes the latest entry that `pin` made or, if there
 * is none, the latest of all. */
static Py_ssize_t entry_to_remove(PyObject *pins, uint32_t label, bool is_object) {
    for (Py_ssize_t i = PyList_GET_SIZE(pins); i--;)
        if (is_object ? entry_at(pins, i) == 2L * label + 1 : entry_at(pins, i) % 2 == 0) return i;
    return PyList_GET_SIZE(pins) - 1;
}

static uint32_t latest_label(PyObject *pins) {
    for (Py_ssize_t i = PyList_GET_SIZE(pins); i--;)
        if (entry_at(pins, i) / 2) return (uint32_t)(entry_at(pins, i) / 2);
    return 0;
}

/* It runs in destructors too, so it raises nothing and leaves a pending exception as it is. */
pa_status pins_remove(pa_arena *core, PyObject *pin_labels, pa_handle block, uint32_t label,
                      bool is_object) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *id = PyLong_FromUnsignedLongLong(block.id);
    PyObject *pins = id ? PyDict_GetItemWithError(pin_labels, id) : NULL;
    uint32_t remaining = 0;
    if (pins && PyList_GET_SIZE(pins) == 1) {
        PyDict_DelItem(pin_labels, id);
    } else if (pins) {
        Py_ssize_t i = entry_to_remove(pins, label, is_object);
        PyList_SetSlice(pins, i, i + 1, NULL);
        remaining = latest_label(pins);
    }
    Py_XDECREF(id);
    PyErr_Restore(type, value, traceback);
    return pa_unpin_leaving(core, block, remaining);
}
