/* A replay: instructions that are read from Python once, and then run many times.
 * graph/engines/instructions.py says what each one does. */
#ifndef PK_REPLAY_H
#define PK_REPLAY_H

#include "binding.h"
#include "tuner.h"

// clang-format off
#define REPLAY_OPCODES(X) \
    X(LAUNCH) X(LEASE) X(BIND) X(FREE) X(PIN) X(UNPIN) X(LOAD) X(STORE) X(CALL) X(COUNT) X(LOOP) \
    X(POLL) X(COMMIT)
// clang-format on

#define X(name) OP_##name,
typedef enum { REPLAY_OPCODES(X) N_OPCODES } opcode;
#undef X

enum { NO_REGISTER = -1 };

/* Where a tensor starts: `offset` bytes into the buffer that a register holds. With no register,
 * `offset` is the address itself. */
typedef struct {
    Py_ssize_t reg;
    intptr_t offset;
} location;

/* Consecutive launches that run side by side, with pk_overlap's `team` and `threads`. */
typedef struct {
    int launches, team, threads;
    int64_t elements;
} replay_stage;

typedef struct {
    bound_call bound;
    location scratch;
    size_t scratch_bytes;
    replay_stage stage;     /* the stage that it starts; with no launches, there is none */
    unsigned fewer_threads; /* the powers of two on which its scratch is enough too, as bits */
    bool can_fail;
    int64_t elements;    /* of all its operands: a rough measure of its time */
    bool relocates;      /* some operand is in a register */
    location operands[]; /* the outs, then the ins */
} replay_launch;

typedef struct {
    int rank;
    npy_intp shape[PK_MAX_RANK], strides[PK_MAX_RANK]; /* strides in bytes */
    location start;
    PyArray_Descr *dtype;
    bool contiguous;
} replay_transfer;

typedef struct replay replay;

/* Runs `body` `count` times. In iteration t, its register i is `t * stride` bytes past port i. */
typedef struct {
    const replay *body;
    Py_ssize_t count;
    PyObject *frames;  /* NULL, or returns the list of the iterations' pinned blocks */
    PyObject *push[2]; /* the size and label of each new block; NULL to use up those in the list */
    Py_ssize_t frame_register;
    struct {
        location start;
        Py_ssize_t stride;
    } ports[];
} replay_loop;

/* Its objects are borrowed from the replay's `source`. */
typedef struct {
    opcode op;
    Py_ssize_t index; /* a register; for LOAD and STORE, a position among the arrays */
    PyObject *args[3];
    union {
        replay_launch *launch;
        replay_transfer *transfer;
        replay_loop *loop;
        int64_t *counter;
    };
} instruction;

struct replay {
    PyObject_HEAD
    PyObject *source;
    PyObject *explain, *lease, *hold, *saved_sets, *saved_set_type;
    instruction *code;
    Py_ssize_t length, n_registers, n_stores, most_operands;
    size_t loop_room; /* the most bytes that the runs of its loops' bodies need at once */
    int threads;      /* the most that any of its launches may use */
    /* These two change under the GIL. A replay that starts no job is not tuned, or even timed. */
    bool has_jobs;
    pk_tuner tuner;
};

/* The bytes that a run needs for its addresses and operands, and for those of its loops. */
static inline size_t room_for(const replay *self) {
    if (!self->n_registers) return self->loop_room;
    return self->most_operands * sizeof(pk_tensor) + self->n_registers * sizeof(char *) +
           self->loop_room;
}

/* Whether it runs without the GIL. */
static inline bool is_native(const instruction *it) {
    return it->op == OP_LAUNCH || (it->op == OP_LOOP && !it->loop->frames);
}

static inline const replay_stage *stage_at(const instruction *it) {
    return it->op == OP_LAUNCH && it->launch->stage.launches ? &it->launch->stage : NULL;
}

PyObject *replay_new(PyTypeObject *type, PyObject *args, PyObject *kwargs);
void replay_dealloc(replay *self);

/* replay_stages.c. The list has (position, launches, threads, team) for each stage. */
void find_stages(replay *self);
PyObject *list_stages(replay *self, PyObject *unused);

static inline void *address_of(location where, char *const *bases) {
    return where.reg == NO_REGISTER ? (void *)where.offset : bases[where.reg] + where.offset;
}

/* The first instruction that failed, and why. */
typedef struct {
    pk_fault fault;
    const replay *body; /* NULL unless it is in a loop's body, */
    Py_ssize_t at;      /* at this position */
} replay_failure;

/* When a run without the GIL next takes it, to look for signals. */
typedef struct {
    bool enabled;
    PyThreadState *thread; /* from PyEval_SaveThread */
    int64_t elements;      /* launched since the clock was last read */
    double due;            /* 0 until it is first read */
} replay_poll;

/* One run of a replay, or of a loop's body: where its operands lie, and what it runs on. */
typedef struct {
    pk_tensor *operands; /* room for the operands of any one launch */
    char **bases;        /* the address of each register's buffer */
    char *loop_room;
    replay_failure *failure;
    replay_poll *poll;
    int threads; /* the most for this run */
} replay_context;

/* replay_launch.c: kernels, and loops of them. A run returns -1 with an exception set or,
 * for a bad index, with none. */
double monotonic_seconds(void);
void lay_out_room(replay_context *context, const replay *self);
int run_native(const replay_context *context, const instruction *it);
int run_stage(const replay_context *context, const instruction *first);
int run_pinning_loop(const replay_context *context, const replay_loop *loop);

/* replay_record.c. While it records, this thread runs all tasks of its jobs itself. The array has a
 * row for each task: when it started, its seconds, its job's threads, and its number. */
void start_recording(void);
PyObject *recorded_tasks(void);
void stop_recording(void);

/* replay_arrays.c: NumPy arrays in and out. */
PyObject *new_array_for(const replay_transfer *transfer);
int load_array(const replay_transfer *transfer, void *data, PyObject *array, int threads);
int store_array(const replay_transfer *transfer, void *data, PyObject *array, int threads);
PyObject *call_signature(PyObject *unused, PyObject *const *args, Py_ssize_t count);

#endif
