/* trace=True: the stack behind each block that a library allocates. The core knows only label
 * numbers, so a label gets another number for each stack that uses it. */
#include "arena_shim.h"

/* The core may outlive its Heap, so the labeller looks the Heap up here, under the GIL. */
static Heap *traced_heaps;

/* PyTorch allocates with the GIL released, and NumPy sometimes does. A failure only costs the block
 * its line. */
static uint32_t label_running_line(pa_arena *core) {
    shim_python_state state;
    if (!shim_enter_python(&state)) return 0;
    Heap *heap = traced_heaps;
    while (heap && heap->core != core) heap = heap->next_traced;
    uint32_t label = 0;
    if (heap && heap_label_id(heap, Py_None, &label) < 0) label = 0;
    shim_leave_python(&state);
    return label;
}

void trace_stop(Heap *self) {
    if (!self->trace) return;
    Heap **link = &traced_heaps;
    while (*link != self) link = &(*link)->next_traced;
    *link = self->next_traced;
    self->trace = false;
    pa_set_labeller(self->core, NULL);
}

static int trace_start(Heap *self) {
    PyObject *done = PyObject_CallMethod((PyObject *)self, "_before_trace", NULL);
    if (!done) return -1;
    Py_DECREF(done);
    if (self->trace) return 0;
    Py_XSETREF(self->traced_from, stack_current(NULL, NULL));
    if (!self->traced_from) return -1;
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
