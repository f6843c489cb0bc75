/* Reads a replay's instructions from Python. */
#include "replay.h"
#include "pool.h"
#include "signatures.h"

typedef struct {
    replay *self;
    PyObject *registers; /* dict: the register of each buffer that has no fixed address */
    int threads, isa;
} binder;

static int check_register(const binder *b, Py_ssize_t reg) {
    if (reg >= 0 && reg < b->self->n_registers) return 0;
    if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "there is no register %zd", reg);
    return -1;
}

static int locate(const binder *b, PyObject *tensor, intptr_t itemsize, location *to) {
    *to = (location){NO_REGISTER, 0};
    if (tensor == Py_None) return 0;
    PyObject *buffer = PyObject_GetAttrString(tensor, "buffer");
    PyObject *offset = buffer ? PyObject_GetAttrString(tensor, "offset") : NULL;
    PyObject *reg = offset ? PyDict_GetItemWithError(b->registers, buffer) : NULL;
    void *base = NULL;
    if (reg)
        check_register(b, to->reg = PyLong_AsSsize_t(reg));
    else if (!PyErr_Occurred())
        read_pointer(buffer, &base);
    if (!PyErr_Occurred()) to->offset = (intptr_t)base + PyLong_AsSsize_t(offset) * itemsize;
    Py_XDECREF(buffer);
    Py_XDECREF(offset);
    return PyErr_Occurred() ? -1 : 0;
}

static int locate_operands(const binder *b, PyObject *given, const pk_tensor *tensors, location *to,
                           bool *relocates) {
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(given); i++) {
        PyObject *tensor = PySequence_Fast_GET_ITEM(given, i);
        intptr_t itemsize = tensor == Py_None ? 0 : (intptr_t)pk_itemsize(tensors[i].dtype);
        if (locate(b, tensor, itemsize, &to[i]) < 0) return -1;
        if (to[i].reg == NO_REGISTER)
            ((pk_tensor *)tensors)[i].data = (void *)to[i].offset;
        else
            *relocates = true;
    }
    return 0;
}

static int64_t count_elements(const pk_tensor *tensors, int count) {
    int64_t total = 0;
    for (int i = 0; i < count; i++) total += pk_size(&tensors[i]);
    return total;
}

static unsigned fewer_threads_for(bound_call bound, size_t scratch_size) {
    unsigned counts = 0;
    for (int most = bound.call.threads, threads = 1; threads < most; threads *= 2) {
        bound.call.threads = threads;
        if (scratch_bytes(&bound) <= scratch_size) counts |= threads;
    }
    return counts;
}

static int bind_launch(const binder *b, PyObject *item, instruction *to) {
    PyObject *op, *parts[4], *scratch, *own_isa = NULL;
    Py_ssize_t scratch_size;
    int threads = b->threads, isa = b->isa;
    bound_call bound;
    if (!PyArg_ParseTuple(item, "OOOOOOn|iO", &op, &parts[0], &parts[1], &parts[2], &parts[3],
                          &scratch, &scratch_size, &threads, &own_isa) ||
        (own_isa && read_isa(own_isa, &isa) < 0) ||
        bind_call_on(isa, parts, threads, false, &bound) < 0)
        return -1;
    Py_ssize_t count = bound.call.n_out + bound.call.n_in;
    replay_launch *launch = to->launch = PyMem_Malloc(sizeof *launch + count * sizeof(location));
    if (!launch) {
        release_call(&bound);
        PyErr_NoMemory();
        return -1;
    }
    *launch = (replay_launch){.bound = bound, .scratch_bytes = scratch_bytes(&bound)};
    launch->fewer_threads = fewer_threads_for(bound, launch->scratch_bytes);
    launch->can_fail = pk_signature_of((int)PyLong_AsLong(parts[0]))->checks != NULL;
    launch->elements = count_elements(bound.call.out, bound.call.n_out) +
                       count_elements(bound.call.in, bound.call.n_in);
    b->self->threads = Py_MAX(b->self->threads, threads);
    if (count > b->self->most_operands) b->self->most_operands = count;
    if (launch->scratch_bytes > (size_t)scratch_size) {
        PyErr_SetString(PyExc_ValueError, "a launch needs more scratch than it was given");
        return -1;
    }
    location *outs = launch->operands, *ins = outs + bound.call.n_out;
    if (locate_operands(b, parts[1], bound.call.out, outs, &launch->relocates) < 0 ||
        locate_operands(b, parts[2], bound.call.in, ins, &launch->relocates) < 0)
        return -1;
    return locate(b, scratch, 1, &launch->scratch);
}

static int bind_transfer(const binder *b, PyObject *item, instruction *to) {
    PyObject *op, *tensor, *shape, *strides;
    PyArray_Descr *dtype;
    int contiguous;
    if (!PyArg_ParseTuple(item, "OnOOOO!p", &op, &to->index, &tensor, &shape, &strides,
                          &PyArrayDescr_Type, &dtype, &contiguous))
        return -1;
    if (to->index < 0) {
        PyErr_SetString(PyExc_ValueError, "an array's position is negative");
        return -1;
    }
    replay_transfer *transfer = to->transfer = PyMem_Malloc(sizeof *transfer);
    if (!transfer) {
        PyErr_NoMemory();
        return -1;
    }
    transfer->dtype = dtype;
    transfer->contiguous = contiguous;
    int rank = transfer->rank = PyArray_IntpFromSequence(shape, transfer->shape, PK_MAX_RANK);
    if (rank < 0 || rank > PK_MAX_RANK ||
        PyArray_IntpFromSequence(strides, transfer->strides, PK_MAX_RANK) != rank) {
        if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "%R has a bad layout", tensor);
        return -1;
    }
    for (int d = 0; d < rank; d++) transfer->strides[d] *= PyDataType_ELSIZE(dtype);
    return locate(b, tensor, PyDataType_ELSIZE(dtype), &transfer->start);
}

static int bind_pin(const binder *b, PyObject *item, instruction *to) {
    PyObject *op;
    if (!PyArg_ParseTuple(item, "OOOO!", &op, &to->args[0], &to->args[1], &PyTuple_Type,
                          &to->args[2]))
        return -1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(to->args[2]); i++)
        if (check_register(b, PyLong_AsSsize_t(PyTuple_GET_ITEM(to->args[2], i))) < 0) return -1;
    return 0;
}

static int bind_loop(const binder *b, PyObject *item, instruction *to) {
    PyObject *op, *ports, *frames, *nbytes, *label;
    const replay *body;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(item, "OO!nO!OOO", &op, &replay_type, &body, &count, &PyTuple_Type,
                          &ports, &frames, &nbytes, &label))
        return -1;
    bool fits = PyTuple_GET_SIZE(ports) == body->n_registers;
    for (Py_ssize_t at = 0; at < body->length; at++) fits &= is_native(&body->code[at]);
    if (!fits) {
        PyErr_SetString(PyExc_ValueError, "a loop's body needs launches and a port per register");
        return -1;
    }
    replay_loop *loop = to->loop =
        PyMem_Malloc(sizeof *loop + body->n_registers * sizeof *loop->ports);
    if (!loop) {
        PyErr_NoMemory();
        return -1;
    }
    *loop = (replay_loop){body,
                          count,
                          frames == Py_None ? NULL : frames,
                          {nbytes == Py_None ? NULL : nbytes, label},
                          NO_REGISTER};
    b->self->threads = Py_MAX(b->self->threads, body->threads);
    if (room_for(body) > b->self->loop_room) b->self->loop_room = room_for(body);
    for (Py_ssize_t i = 0; i < body->n_registers; i++) {
        PyObject *tensor;
        Py_ssize_t itemsize;
        if (!PyArg_Parse(PyTuple_GET_ITEM(ports, i), "(Onn)", &tensor, &itemsize,
                         &loop->ports[i].stride) ||
            locate(b, tensor, itemsize, &loop->ports[i].start) < 0)
            return -1;
        if (tensor == Py_None) loop->frame_register = i;
    }
    if ((loop->frame_register == NO_REGISTER) == !loop->frames) return 0;
    PyErr_SetString(PyExc_ValueError, "a loop has frames if and only if a port has no tensor");
    return -1;
}

static int bind_instruction(const binder *b, PyObject *item, instruction *to) {
    PyObject *op;
    switch (to->op) {
    case OP_LAUNCH: return bind_launch(b, item, to);
    case OP_LOAD: return bind_transfer(b, item, to);
    case OP_STORE:
        if (bind_transfer(b, item, to) < 0) return -1;
        if (to->index < b->self->n_stores) return 0;
        PyErr_SetString(PyExc_ValueError, "a store is past the last result");
        return -1;
    case OP_LOOP: return bind_loop(b, item, to);
    case OP_PIN: return bind_pin(b, item, to);
    case OP_LEASE:
    case OP_BIND:
    case OP_FREE:
        if (!PyArg_ParseTuple(item, to->op == OP_LEASE ? "OnOO" : "On", &op, &to->index,
                              &to->args[0], &to->args[1]))
            return -1;
        return check_register(b, to->index);
    case OP_POLL:
    case OP_COMMIT: return 0;
    case OP_UNPIN:
    case OP_CALL: return PyArg_ParseTuple(item, "OO", &op, &to->args[0]) ? 0 : -1;
    case OP_COUNT:
        if (!PyArg_ParseTuple(item, "OO", &op, &to->args[0])) return -1;
        return read_pointer(to->args[0], (void **)&to->counter);
    default: PyErr_Format(PyExc_ValueError, "there is no instruction %R", item); return -1;
    }
}

static int bind_all(const binder *b, PyObject *items) {
    replay *self = b->self;
    if (!(self->code = PyMem_Calloc(PyTuple_GET_SIZE(items) + 1, sizeof(instruction)))) {
        PyErr_NoMemory();
        return -1;
    }
    while (self->length < PyTuple_GET_SIZE(items)) {
        PyObject *item = PyTuple_GET_ITEM(items, self->length);
        instruction *to = &self->code[self->length++];
        bool has_opcode = PyTuple_Check(item) && PyTuple_GET_SIZE(item) > 0;
        long op = has_opcode ? PyLong_AsLong(PyTuple_GET_ITEM(item, 0)) : N_OPCODES;
        to->op = op >= 0 && op < N_OPCODES ? (opcode)op : N_OPCODES;
        if (bind_instruction(b, item, to) < 0) return -1;
    }
    find_stages(self);
    pk_tuner_init(&self->tuner, self->threads = Py_MIN(self->threads, PK_MAX_THREADS));
    return 0;
}

/* Replay(instructions, registers, stores, threads, isa, explain, lease, hold, saved sets, their
 * type) */
PyObject *replay_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    replay *self = (replay *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->source = Py_NewRef(args);
    binder b = {.self = self};
    PyObject *items, *isa;
    if (PyArg_ParseTuple(args, "O!O!niOOOOO!O", &PyTuple_Type, &items, &PyDict_Type, &b.registers,
                         &self->n_stores, &b.threads, &isa, &self->explain, &self->lease,
                         &self->hold, &PyDict_Type, &self->saved_sets, &self->saved_set_type)) {
        self->n_registers = PyDict_GET_SIZE(b.registers);
        self->threads = b.threads;
        if (read_isa(isa, &b.isa) == 0 && bind_all(&b, items) == 0) return (PyObject *)self;
    }
    Py_DECREF(self);
    return NULL;
}

void replay_dealloc(replay *self) {
    PyObject_GC_UnTrack(self);
    for (Py_ssize_t i = 0; i < self->length; i++) {
        instruction *it = &self->code[i];
        if (it->op == OP_LAUNCH && it->launch) {
            release_call(&it->launch->bound);
            PyMem_Free(it->launch);
        } else if (it->op == OP_LOAD || it->op == OP_STORE) {
            PyMem_Free(it->transfer);
        } else if (it->op == OP_LOOP) {
            PyMem_Free(it->loop);
        }
    }
    PyMem_Free(self->code);
    Py_XDECREF(self->source);
    Py_TYPE(self)->tp_free(self);
}
