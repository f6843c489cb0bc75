/* Runs a replay's launches, and loops whose body is a replay of launches. */
#include "replay.h"

#include <time.h>

#include "pool_replay.h"

/* A small step never reads the clock. Polls are far apart, since each may have to wait some
 * milliseconds for another thread to give up the GIL. */
#define ELEMENTS_PER_CLOCK (1 << 20)
#define ELEMENTS_PER_LAUNCH 256
#define SECONDS_PER_POLL 0.05

double monotonic_seconds(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + (double)t.tv_nsec * 1e-9;
}

static int poll_signals(replay_poll *poll) {
    int status = 0;
    poll->elements = 0;
    if (poll->due && monotonic_seconds() < poll->due) return 0;
    if (poll->due) {
        PyEval_RestoreThread(poll->thread);
        status = PyErr_CheckSignals();
        poll->thread = PyEval_SaveThread();
    }
    poll->due = monotonic_seconds() + SECONDS_PER_POLL;
    return status;
}

/* Takes the operands and addresses of `self` from the start of the room for loops. */
void lay_out_room(replay_context *context, const replay *self) {
    if (!self->n_registers) return;
    context->operands = (pk_tensor *)context->loop_room;
    context->bases = (char **)(context->operands + self->most_operands);
    context->loop_room = (char *)(context->bases + self->n_registers);
}

/* Counts work that is about to start, and lets signal handlers run if it is time. */
static int count_work(replay_poll *poll, int64_t elements) {
    poll->elements += elements + ELEMENTS_PER_LAUNCH;
    return poll->enabled && poll->elements > ELEMENTS_PER_CLOCK ? poll_signals(poll) : 0;
}

static int run_launch(const replay_context *context, const replay_launch *launch) {
    pk_call call = launch->bound.call;
    if (context->threads < call.threads && launch->fewer_threads & context->threads)
        call.threads = context->threads;
    call.fault = &context->failure->fault;
    call.scratch = address_of(launch->scratch, context->bases);
    if (launch->relocates) {
        pk_tensor *operands = context->operands;
        memcpy(operands, call.out, call.n_out * sizeof *operands);
        memcpy(operands + call.n_out, call.in, call.n_in * sizeof *operands);
        for (int i = 0; i < call.n_out + call.n_in; i++)
            operands[i].data = address_of(launch->operands[i], context->bases);
        call.out = operands;
        call.in = operands + call.n_out;
    }
    /* With too little scratch to plan for fewer threads, it keeps its tasks and gets fewer. */
    const bool limited = context->threads < call.threads;
    if (limited) pk_limit_threads(context->threads);
    const pk_status status = launch->bound.kernel->run(&call);
    if (limited) pk_limit_threads(0);
    return status == PK_OK ? 0 : -1;
}

typedef struct {
    const replay_context *context;
    const instruction *first;
    bool failed; /* only the last launch can */
} stage_run;

static void run_in_stage(void *context, int64_t task, int Py_UNUSED(worker)) {
    stage_run *run = context;
    if (run_launch(run->context, run->first[task].launch) < 0) run->failed = true;
}

int run_stage(const replay_context *context, const instruction *first) {
    const replay_stage *stage = stage_at(first);
    stage_run run = {context, first, false};
    if (count_work(context->poll, stage->elements) < 0) return -1;
    pk_overlap(Py_MIN(stage->team, context->threads), Py_MIN(stage->threads, context->threads),
               stage->launches, run_in_stage, &run);
    return run.failed ? -1 : 0;
}

static int run_iteration(const replay_context *outer, const replay_loop *loop, Py_ssize_t t,
                         void *frame) {
    const replay *body = loop->body;
    replay_failure *failure = outer->failure;
    replay_context context = *outer;
    lay_out_room(&context, body);
    for (Py_ssize_t i = 0; i < body->n_registers; i++) {
        char *start = address_of(loop->ports[i].start, outer->bases);
        context.bases[i] = i == loop->frame_register ? frame : start + t * loop->ports[i].stride;
    }
    for (Py_ssize_t at = 0; at < body->length; at++) {
        if (run_native(&context, &body->code[at]) == 0) continue;
        if (!failure->body) failure->body = body, failure->at = at;
        return -1;
    }
    return 0;
}

int run_native(const replay_context *context, const instruction *it) {
    if (it->op == OP_LAUNCH) {
        if (count_work(context->poll, it->launch->elements) < 0) return -1;
        return run_launch(context, it->launch);
    }
    int status = 0;
    for (Py_ssize_t t = 0; status == 0 && t < it->loop->count; t++)
        status = run_iteration(context, it->loop, t, NULL);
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

static int run_on_last_frame(const replay_context *context, const replay_loop *loop, Py_ssize_t t,
                             PyObject *frames) {
    PyObject *frame = PySequence_GetItem(frames, -1);
    PyObject *block = frame ? PyTuple_GetItem(frame, 1) : NULL;
    void *address;
    int status = block ? read_pointer(block, &address) : -1;
    if (status == 0) {
        context->poll->thread = PyEval_SaveThread();
        status = run_iteration(context, loop, t, address);
        PyEval_RestoreThread(context->poll->thread);
    }
    Py_XDECREF(frame);
    return status;
}

int run_pinning_loop(const replay_context *context, const replay_loop *loop) {
    PyObject *frames = PyObject_CallNoArgs(loop->frames);
    int status = frames ? 0 : -1;
    for (Py_ssize_t t = 0; status == 0 && t < loop->count; t++) {
        if (loop->push[0]) status = push_frame(loop, frames);
        if (status == 0) status = run_on_last_frame(context, loop, t, frames);
        if (status == 0 && !loop->push[0]) status = PySequence_DelItem(frames, -1);
    }
    Py_XDECREF(frames);
    return status;
}
