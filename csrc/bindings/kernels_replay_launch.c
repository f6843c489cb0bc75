/* Runs a replay's launches, and loops whose body is a replay of launches. */
#include "kernels_replay.h"

replay_memory memory_in(char *room, const replay *self, replay_failure *failure) {
    replay_memory memory = {.loop_room = room, .failure = failure};
    if (self->n_registers) {
        memory.operands = (pk_tensor *)room;
        memory.bases = (char **)(memory.operands + self->most_operands);
        memory.loop_room = (char *)(memory.bases + self->n_registers);
    }
    return memory;
}

static pk_status run_launch(const replay_memory *memory, const replay_launch *launch) {
    pk_call call = launch->bound.call;
    call.fault = &memory->failure->fault;
    call.scratch = address_of(launch->scratch, memory->bases);
    if (launch->relocates) {
        pk_tensor *operands = memory->operands;
        memcpy(operands, call.out, call.n_out * sizeof *operands);
        memcpy(operands + call.n_out, call.in, call.n_in * sizeof *operands);
        for (int i = 0; i < call.n_out + call.n_in; i++)
            operands[i].data = address_of(launch->operands[i], memory->bases);
        call.out = operands;
        call.in = operands + call.n_out;
    }
    return launch->bound.kernel->run(&call);
}

static pk_status run_iteration(const replay_memory *outer, const replay_loop *loop, Py_ssize_t t,
                               void *frame) {
    const replay *body = loop->body;
    replay_failure *failure = outer->failure;
    replay_memory memory = memory_in(outer->loop_room, body, failure);
    for (Py_ssize_t i = 0; i < body->n_registers; i++) {
        char *start = address_of(loop->ports[i].start, outer->bases);
        memory.bases[i] = i == loop->frame_register ? frame : start + t * loop->ports[i].stride;
    }
    for (Py_ssize_t at = 0; at < body->length; at++) {
        pk_status status = run_native(&memory, &body->code[at]);
        if (status == PK_OK) continue;
        if (!failure->body) failure->body = body, failure->at = at;
        return status;
    }
    return PK_OK;
}

pk_status run_native(const replay_memory *memory, const instruction *it) {
    if (it->op == OP_LAUNCH) return run_launch(memory, it->launch);
    pk_status status = PK_OK;
    for (Py_ssize_t t = 0; status == PK_OK && t < it->loop->count; t++)
        status = run_iteration(memory, it->loop, t, NULL);
    return status;
}

static int push_frame(const replay_loop *loop, PyObject *frames) {
    if (PyErr_CheckSignals() < 0) return -1;
    PyObject *args[] = {PyObject_Vectorcall(loop->body->lease, loop->push, 2, NULL), loop->push[1]};
    PyObject *pin = args[0] ? PyObject_Vectorcall(loop->body->hold, args, 2, NULL) : NULL;
    PyObject *frame = pin ? PyTuple_Pack(2, pin, args[0]) : NULL;
    int status = frame ? PyList_Append(frames, frame) : -1;
    Py_XDECREF(frame);
    Py_XDECREF(pin);
    Py_XDECREF(args[0]);
    return status;
}

static int run_on_last_frame(const replay_memory *memory, const replay_loop *loop, Py_ssize_t t,
                             PyObject *frames) {
    PyObject *frame = PySequence_GetItem(frames, -1);
    PyObject *block = frame ? PyTuple_GetItem(frame, 1) : NULL;
    void *address;
    int status = block ? read_pointer(block, &address) : -1;
    if (status == 0) {
        PyThreadState *thread = PyEval_SaveThread();
        status = run_iteration(memory, loop, t, address) == PK_OK ? 0 : -1;
        PyEval_RestoreThread(thread);
    }
    Py_XDECREF(frame);
    return status;
}

/* Returns -1 with an exception set or, for a bad index, with none. */
int run_pinning_loop(const replay_memory *memory, const replay_loop *loop) {
    PyObject *frames = PyObject_CallNoArgs(loop->frames);
    int status = frames ? 0 : -1;
    for (Py_ssize_t t = 0; status == 0 && t < loop->count; t++) {
        if (loop->push[0]) status = push_frame(loop, frames);
        if (status == 0) status = run_on_last_frame(memory, loop, t, frames);
        if (status == 0 && !loop->push[0]) status = PySequence_DelItem(frames, -1);
    }
    Py_XDECREF(frames);
    return status;
}
