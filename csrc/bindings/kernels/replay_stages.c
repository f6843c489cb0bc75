/* Groups consecutive launches that are independent into stages, which run side by side. */
#include "replay.h"

#include "footprint.h"
#include "pool.h"

/* Where the buffers in registers lie is not known yet, so a launch that has any never joins. */
static bool join(pk_footprint *stage, const replay_launch *launch) {
    if (launch->relocates || launch->scratch.reg != NO_REGISTER) return false;
    pk_call call = launch->bound.call;
    call.scratch = address_of(launch->scratch, NULL);
    return pk_footprint_add(stage, &call, launch->scratch_bytes);
}

/* Finds the longest stage that starts at `first`, and returns how many instructions it covers. A
 * launch that can fail is the last of its stage, so that nothing after it runs if it does. */
static Py_ssize_t find_stage(instruction *first, const instruction *end) {
    pk_footprint spans;
    replay_stage stage = {0};
    int64_t largest = 0;
    spans.count = 0;
    for (const instruction *it = first; it < end && it->op == OP_LAUNCH; it++) {
        const replay_launch *launch = it->launch;
        const int team = Py_MAX(stage.team, launch->bound.call.threads);
        if (stage.elements + launch->elements > team * MOST_OVERLAP || !join(&spans, launch)) break;
        stage.launches++;
        stage.elements += launch->elements;
        stage.team = team;
        largest = Py_MAX(largest, launch->elements);
        if (launch->can_fail) break;
    }
    if (stage.team > 1 && stage.elements - largest >= LEAST_OVERLAP) {
        stage.threads = Py_MAX(2, pk_threads_for(stage.team, (double)stage.elements));
        first->launch->stage = stage;
    }
    return Py_MAX(stage.launches, 1);
}

void find_stages(replay *self) {
    const instruction *end = self->code + self->length;
    for (instruction *it = self->code; it < end;) it += find_stage(it, end);
}

PyObject *list_stages(replay *self, PyObject *Py_UNUSED(unused)) {
    PyObject *stages = PyList_New(0);
    for (Py_ssize_t at = 0; stages && at < self->length; at++) {
        const replay_stage *it = stage_at(&self->code[at]);
        if (!it) continue;
        PyObject *row = Py_BuildValue("niii", at, it->launches, it->threads, it->team);
        if (!row || PyList_Append(stages, row) < 0) Py_CLEAR(stages);
        Py_XDECREF(row);
    }
    return stages;
}
