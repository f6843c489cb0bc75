/* A replay: instructions that are read from Python once, and then run many times.
 * graph/engines/instructions.py says what each one does. */
#ifndef PK_REPLAY_H
#define PK_REPLAY_H

#include "kernels_binding.h"

#define REPLAY_OPCODES(X)                                                                          \
    X(LAUNCH) X(LEASE) X(BIND) X(FREE) X(PIN) X(UNPIN) X(LOAD) X(STORE) X(CALL) X(COUNT)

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

typedef struct {
    bound_call bound;
    location scratch;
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

/* Its objects are borrowed from the replay's `source`. */
typedef struct {
    opcode op;
    Py_ssize_t index; /* a register; for LOAD and STORE, a position among the arrays */
    PyObject *args[3];
    union {
        replay_launch *launch;
        replay_transfer *transfer;
        int64_t *counter;
    };
} instruction;

typedef struct {
    PyObject_HEAD
    PyObject *source;
    PyObject *explain, *lease, *hold, *saved_sets, *saved_set_type;
    instruction *code;
    Py_ssize_t length, n_registers, n_stores, most_operands;
} replay;

PyObject *replay_new(PyTypeObject *type, PyObject *args, PyObject *kwargs);
void replay_dealloc(replay *self);

static inline void *address_of(location where, char *const *bases) {
    return where.reg == NO_REGISTER ? (void *)where.offset : bases[where.reg] + where.offset;
}

/* kernels_replay_arrays.c: NumPy arrays in and out. */
PyObject *new_array_for(const replay_transfer *transfer);
int load_array(const replay_transfer *transfer, void *data, PyObject *array);
int store_array(const replay_transfer *transfer, void *data, PyObject *array);
PyObject *call_signature(PyObject *unused, PyObject *const *args, Py_ssize_t count);

#endif
