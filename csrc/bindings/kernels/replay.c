/* Runs a replay. A run keeps its state to itself, so several threads may run one replay. */
#include "replay.h"
#include "pool_replay.h"

static PyObject *s_label, *s_replayed;

typedef struct {
    const replay *replay;
    PyObject *frame;   /* list: the buffer in each register */
    PyObject *arrays;  /* tuple: what LOAD reads */
    PyObject *results; /* list: what STORE writes */
    double *times;     /* NULL, or when each instruction started, and then when the last ended */
    replay_context context;
    replay_failure failure;
    replay_poll poll;
} run_state;

/* Runs consecutive launches without the GIL. `*at` ends on the last one that started. A timed
 * run takes them one at a time. */
static int run_launches(run_state *run, Py_ssize_t *at) {
    const replay *self = run->replay;
    int status;
    run->poll.thread = PyEval_SaveThread();
    for (;; ++*at) {
        const instruction *it = &self->code[*at];
        const replay_stage *stage = run->times || run->context.threads == 1 ? NULL : stage_at(it);
        status = (stage ? run_stage : run_native)(&run->context, it);
        if (stage) *at += stage->launches - 1;
        if (run->times) run->times[*at + 1] = monotonic_seconds();
        if (status < 0 || *at + 1 == self->length || !is_native(&self->code[*at + 1])) break;
    }
    PyEval_RestoreThread(run->poll.thread);
    return status;
}

/* The frame is always read with bounds checks, because a call to Python may have emptied it. */
static int bind_register(run_state *run, Py_ssize_t reg) {
    PyObject *buffer = PyList_GetItem(run->frame, reg);
    if (!buffer) return -1;
    if (!PyLong_CheckExact(buffer)) return read_pointer(buffer, (void **)&run->context.bases[reg]);
    run->context.bases[reg] = PyLong_AsVoidPtr(buffer);
    return PyErr_Occurred() ? -1 : 0;
}

static int lease(run_state *run, const instruction *it) {
    if (PyErr_CheckSignals() < 0) return -1;
    PyObject *given = PyList_GetItem(run->frame, it->index);
    if (!given) return -1;
    if (given == Py_None) {
        PyObject *block = PyObject_Vectorcall(run->replay->lease, it->args, 2, NULL);
        if (!block || PyList_SetItem(run->frame, it->index, block) < 0) return -1;
    }
    return bind_register(run, it->index);
}

/* A new tuple: `earlier`, and then a pin and its block for each register. */
static PyObject *with_pins(run_state *run, PyObject *earlier, PyObject *label,
                           PyObject *registers) {
    Py_ssize_t at = earlier ? PyTuple_Size(earlier) : 0;
    PyObject *all = at < 0 ? NULL : PyTuple_New(at + 2 * PyTuple_GET_SIZE(registers));
    for (Py_ssize_t i = 0; all && i < at; i++)
        PyTuple_SET_ITEM(all, i, Py_NewRef(PyTuple_GET_ITEM(earlier, i)));
    for (Py_ssize_t i = 0; all && i < PyTuple_GET_SIZE(registers); i++) {
        Py_ssize_t reg = PyLong_AsSsize_t(PyTuple_GET_ITEM(registers, i));
        PyObject *args[] = {Py_XNewRef(PyList_GetItem(run->frame, reg)), label};
        PyObject *pin = args[0] ? PyObject_Vectorcall(run->replay->hold, args, 2, NULL) : NULL;
        PyTuple_SET_ITEM(all, at++, pin);
        PyTuple_SET_ITEM(all, at++, args[0]);
        if (!pin) Py_CLEAR(all);
    }
    return all;
}

/* Adds to the `replayed` of a SavedSet of graph/core/saver.py, which it makes if need be. */
static int pin(run_state *run, const instruction *it) {
    const replay *self = run->replay;
    PyObject *key = it->args[0], *label = it->args[1], *earlier = NULL;
    PyObject *set = Py_XNewRef(PyDict_GetItemWithError(self->saved_sets, key));
    if (set)
        earlier = PyObject_GetAttr(set, s_replayed);
    else if (!PyErr_Occurred() && (set = PyObject_CallNoArgs(self->saved_set_type)) &&
             PyObject_SetAttr(set, s_label, label) == 0)
        PyDict_SetItem(self->saved_sets, key, set);
    PyObject *pins = PyErr_Occurred() ? NULL : with_pins(run, earlier, label, it->args[2]);
    int status = pins ? PyObject_SetAttr(set, s_replayed, pins) : -1;
    Py_XDECREF(pins);
    Py_XDECREF(earlier);
    Py_XDECREF(set);
    return status;
}

static int unpin(const replay *self, PyObject *key) {
    int found = PyDict_Contains(self->saved_sets, key);
    return found > 0 ? PyDict_DelItem(self->saved_sets, key) : found;
}

static int transfer(run_state *run, const instruction *it) {
    PyObject *array = it->op == OP_LOAD ? PyTuple_GetItem(run->arrays, it->index)
                                        : PyList_GetItem(run->results, it->index);
    if (!array) return -1;
    void *data = address_of(it->transfer->start, run->context.bases);
    const int threads = run->context.threads;
    return (it->op == OP_LOAD ? load_array : store_array)(it->transfer, data, array, threads);
}

static int call_out(run_state *run, PyObject *function) {
    PyObject *args[] = {run->frame, run->arrays, run->results};
    PyObject *result = PyObject_Vectorcall(function, args, 3, NULL);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static int run_instruction(run_state *run, const instruction *it) {
    switch (it->op) {
    case OP_LEASE: return lease(run, it);
    case OP_BIND: return bind_register(run, it->index);
    case OP_FREE: return PyList_SetItem(run->frame, it->index, Py_NewRef(Py_None));
    case OP_PIN: return pin(run, it);
    case OP_UNPIN: return unpin(run->replay, it->args[0]);
    case OP_LOAD:
    case OP_STORE: return transfer(run, it);
    case OP_CALL: return call_out(run, it->args[0]);
    case OP_COUNT: ++*it->counter; return 0;
    case OP_LOOP: return run_pinning_loop(&run->context, it->loop);
    case OP_POLL: run->poll.enabled = on_main_thread(); return 0;
    case OP_COMMIT: run->poll.enabled = false; return begin_commit();
    default: Py_UNREACHABLE();
    }
}

/* Raises what `explain(position, cause)` returns. The cause is the pending exception or, if there
 * is none, the (value, limit) of a bad index. A loop's body explains its own first. */
static void raise_explained(run_state *run, Py_ssize_t at) {
    PyObject *type, *cause, *traceback;
    PyErr_Fetch(&type, &cause, &traceback);
    if (type) {
        PyErr_NormalizeException(&type, &cause, &traceback);
        if (traceback) PyException_SetTraceback(cause, traceback);
    } else {
        const replay_failure *failure = &run->failure;
        cause =
            Py_BuildValue("LL", (long long)failure->fault.value, (long long)failure->fault.limit);
        if (cause && failure->body)
            Py_SETREF(cause,
                      PyObject_CallFunction(failure->body->explain, "nO", failure->at, cause));
    }
    PyObject *error = cause ? PyObject_CallFunction(run->replay->explain, "nO", at, cause) : NULL;
    if (error) PyErr_Restore(Py_NewRef(Py_TYPE(error)), error, Py_XNewRef(traceback));
    Py_XDECREF(type);
    Py_XDECREF(cause);
    Py_XDECREF(traceback);
}

/* The arrays are made before anything runs, so that nothing can fail after state has changed. */
static PyObject *new_results(const replay *self) {
    PyObject *results = PyList_New(self->n_stores);
    for (Py_ssize_t i = 0; results && i < self->n_stores; i++)
        PyList_SET_ITEM(results, i, Py_NewRef(Py_None));
    for (Py_ssize_t at = self->length, left = self->n_stores; results && left && at--;) {
        const instruction *it = &self->code[at];
        if (it->op != OP_STORE) continue;
        left--;
        PyObject *array = new_array_for(it->transfer);
        if (!array || PyList_SetItem(results, it->index, array) < 0) Py_CLEAR(results);
    }
    return results;
}

static PyObject *run_all(replay *self, PyObject *const *args, Py_ssize_t count, double *times) {
    if (count != 2 || !PyList_Check(args[0]) || !PyTuple_Check(args[1]))
        return PyErr_Format(PyExc_TypeError, "expected a list of buffers and a tuple of arrays");
    if (!pk_thread_buffer()) return PyErr_NoMemory();
    run_state run = {.replay = self, .frame = args[0], .arrays = args[1], .times = times};
    char *room = room_for(self) ? PyMem_Malloc(room_for(self)) : NULL;
    if (room_for(self) && !room) return PyErr_NoMemory();
    const bool tuned = self->has_jobs && !times;
    const uint64_t jobs_before = pk_jobs_started();
    const int threads = tuned ? pk_tuner_threads(&self->tuner) : self->threads;
    const double start = tuned ? monotonic_seconds() : 0;
    run.context = (replay_context){NULL, NULL, room, &run.failure, &run.poll, threads};
    lay_out_room(&run.context, self);
    run.results = new_results(self);
    for (Py_ssize_t at = 0; run.results && at < self->length; at++) {
        const instruction *it = &self->code[at];
        if (times) times[at] = monotonic_seconds();
        if ((is_native(it) ? run_launches(&run, &at) : run_instruction(&run, it)) < 0) {
            Py_CLEAR(run.results);
            raise_explained(&run, at);
        }
    }
    if (times) times[self->length] = monotonic_seconds();
    if (tuned && run.results) pk_tuner_record(&self->tuner, monotonic_seconds() - start);
    self->has_jobs |= self->threads > 1 && pk_jobs_started() != jobs_before;
    PyMem_Free(room);
    return run.results;
}

static PyObject *replay_run(replay *self, PyObject *const *args, Py_ssize_t count) {
    return run_all(self, args, count, NULL);
}

static PyObject *replay_timed(replay *self, PyObject *const *args, Py_ssize_t count) {
    npy_intp length = self->length + 1;
    PyObject *times = PyArray_ZEROS(1, &length, NPY_FLOAT64, 0);
    if (!times) return NULL;
    PyObject *results = run_all(self, args, count, PyArray_DATA((PyArrayObject *)times));
    if (!results) Py_CLEAR(times);
    Py_XDECREF(results);
    return times;
}

static PyObject *replay_recorded(replay *self, PyObject *const *args, Py_ssize_t count) {
    start_recording();
    PyObject *times = replay_timed(self, args, count), *tasks = times ? recorded_tasks() : NULL;
    stop_recording();
    return Py_BuildValue("ONN", PyTuple_GET_ITEM(self->source, 0), times, tasks);
}

static PyObject *replay_opcodes(PyObject *Py_UNUSED(unused), PyObject *Py_UNUSED(args)) {
#define X(name) #name " "
    return PyUnicode_FromString(REPLAY_OPCODES(X));
#undef X
}

static PyObject *replay_create(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    if (!s_label && !(s_label = PyUnicode_InternFromString("label"))) return NULL;
    if (!s_replayed && !(s_replayed = PyUnicode_InternFromString("replayed"))) return NULL;
    return replay_new(type, args, kwargs);
}

/* A custom node that refers to its own graph makes a cycle through the replay. */
static int replay_traverse(replay *self, visitproc visit, void *arg) {
    Py_VISIT(self->source);
    return 0;
}

static PyMethodDef methods[] = {
    {"run", AS_METHOD(replay_run), METH_FASTCALL, NULL},
    {"timed", AS_METHOD(replay_timed), METH_FASTCALL, NULL},
    {"recorded", AS_METHOD(replay_recorded), METH_FASTCALL, NULL},
    {"stages", AS_METHOD(list_stages), METH_NOARGS, NULL},
    {"signature", AS_METHOD(call_signature), METH_FASTCALL | METH_STATIC, NULL},
    {"opcodes", replay_opcodes, METH_NOARGS | METH_STATIC, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject replay_type = {
    .ob_base = PyVarObject_HEAD_INIT(NULL, 0).tp_name = "graph.engines._kernels.Replay",
    .tp_basicsize = sizeof(replay),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = replay_create,
    .tp_dealloc = (destructor)replay_dealloc,
    .tp_traverse = (traverseproc)replay_traverse,
    .tp_methods = methods,
};
