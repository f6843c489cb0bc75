/* Reads Python's Tensors and params into a pk_call, and checks it against the kernel table. */
#include "binding.h"
#include "signatures.h"

/* A Tensor's fields are read through their slot descriptors, since looking each one up by name
 * would be a third of a small launch's cost. */
typedef enum { BUFFER, OFFSET, SHAPE, STRIDES, DTYPE, FIELD_COUNT } field;
static PyObject *field_names[FIELD_COUNT], *field_slots[FIELD_COUNT], *tensor_type, *s_ptr;
static PyArray_Descr *numpy_dtypes[PK_DTYPE_COUNT];

PyArray_Descr *numpy_dtype(int dtype) {
    if (numpy_dtypes[dtype]) return numpy_dtypes[dtype];
    if (dtype == PK_BF16) { /* NumPy has it from ml_dtypes, which is slow to import */
        PyObject *module = PyImport_ImportModule("ml_dtypes");
        if (!module) return NULL;
        Py_DECREF(module);
    }
    PyObject *name = PyUnicode_FromString(pk_dtypes[dtype].name);
    if (name) PyArray_DescrConverter(name, &numpy_dtypes[dtype]);
    Py_XDECREF(name);
    return numpy_dtypes[dtype];
}

int binding_init(void) {
    for (int dtype = 0; dtype < PK_DTYPE_COUNT; dtype++)
        if (dtype != PK_BF16 && !numpy_dtype(dtype)) return -1;
    static const char *const names[FIELD_COUNT] = {"buffer", "offset", "shape", "strides", "dtype"};
    for (field it = 0; it < FIELD_COUNT; it++)
        if (!(field_names[it] = PyUnicode_InternFromString(names[it]))) return -1;
    return (s_ptr = PyUnicode_InternFromString("ptr")) ? 0 : -1;
}

int set_tensor_type(PyObject *type) {
    Py_CLEAR(tensor_type);
    for (field it = 0; it < FIELD_COUNT; it++) {
        Py_XSETREF(field_slots[it], PyObject_GetAttr(type, field_names[it]));
        if (!field_slots[it]) return -1;
        if (!Py_IS_TYPE(field_slots[it], &PyMemberDescr_Type)) {
            PyErr_Format(PyExc_TypeError, "%U must be one of the __slots__", field_names[it]);
            return -1;
        }
    }
    tensor_type = Py_NewRef(type);
    return 0;
}

static PyObject *get_field(PyObject *tensor, field it) {
    if ((PyObject *)Py_TYPE(tensor) != tensor_type)
        return PyObject_GetAttr(tensor, field_names[it]);
    return PyMemberDescr_Type.tp_descr_get(field_slots[it], tensor, tensor_type);
}

static int read_ints(PyObject *tensor, field it, int64_t *to) {
    PyObject *items = get_field(tensor, it);
    if (!items) return -1;
    int count = -1;
    if (PyTuple_Check(items) && PyTuple_GET_SIZE(items) <= PK_MAX_RANK) {
        count = (int)PyTuple_GET_SIZE(items);
        for (int d = 0; d < count; d++) to[d] = PyLong_AsLongLong(PyTuple_GET_ITEM(items, d));
    } else {
        PyErr_Format(PyExc_ValueError, "%U must be a tuple of up to %d ints", field_names[it],
                     PK_MAX_RANK);
    }
    Py_DECREF(items);
    return PyErr_Occurred() ? -1 : count;
}

static int find_dtype(PyObject *dtype) {
    for (int id = 0; id < PK_DTYPE_COUNT; id++)
        if (dtype == (PyObject *)numpy_dtypes[id]) return id;
    /* An equal dtype may be another object, as it is after unpickling. */
    for (int id = 0; PyArray_DescrCheck(dtype) && id < PK_DTYPE_COUNT; id++) {
        if (!numpy_dtype(id)) return -1;
        if (PyArray_EquivTypes((PyArray_Descr *)dtype, numpy_dtypes[id])) return id;
    }
    PyErr_Format(PyExc_TypeError, "%S is not in the dtype table", dtype);
    return -1;
}

static int read_dtype(PyObject *tensor, pk_tensor *to) {
    PyObject *dtype = get_field(tensor, DTYPE);
    to->dtype = dtype ? find_dtype(dtype) : -1;
    Py_XDECREF(dtype);
    return to->dtype < 0 ? -1 : 0;
}

static int read_layout(PyObject *tensor, pk_tensor *to) {
    if (read_dtype(tensor, to) < 0) return -1;
    if ((to->rank = read_ints(tensor, SHAPE, to->shape)) < 0) return -1;
    const int strides = read_ints(tensor, STRIDES, to->strides);
    if (strides >= 0 && strides != to->rank)
        PyErr_Format(PyExc_TypeError, "it has %d axes but %d strides", to->rank, strides);
    return strides == to->rank ? 0 : -1;
}

int read_pointer(PyObject *buffer, void **to) {
    PyObject *ptr = PyObject_GetAttr(buffer, s_ptr);
    if (!ptr) return -1;
    *to = PyLong_AsVoidPtr(ptr);
    Py_DECREF(ptr);
    return PyErr_Occurred() ? -1 : 0;
}

int read_tensor(PyObject *tensor, pk_tensor *to) {
    if (read_layout(tensor, to) < 0) return -1;
    PyObject *buffer = get_field(tensor, BUFFER);
    PyObject *offset = buffer ? get_field(tensor, OFFSET) : NULL;
    if (offset && read_pointer(buffer, &to->data) == 0) {
        int64_t bytes = PyLong_AsLongLong(offset) * (int64_t)pk_itemsize(to->dtype);
        to->data = (char *)to->data + bytes;
    }
    Py_XDECREF(buffer);
    Py_XDECREF(offset);
    return PyErr_Occurred() ? -1 : 0;
}

int read_isa(PyObject *given, int *to) {
    long isa = given == Py_None ? PK_DEFAULT_ISA : PyLong_AsLong(given);
    if (PyErr_Occurred()) return -1;
    *to = (int)isa;
    if (given == Py_None || (*to == isa && pk_isa_available(*to))) return 0;
    PyErr_Format(PyExc_ValueError, "this CPU has no ISA number %ld", isa);
    return -1;
}

static int raise_refusal(const pk_error *error) {
    PyErr_SetString(PyExc_TypeError, error->text);
    return -1;
}

/* Replaces the error from reading an argument with one that names the kernel and the argument. */
static int name_argument(const pk_signature *kernel, const pk_layout *layout, int position) {
    if (!PyErr_ExceptionMatches(PyExc_TypeError) && !PyErr_ExceptionMatches(PyExc_AttributeError) &&
        !PyErr_ExceptionMatches(PyExc_OverflowError))
        return -1;
    PyObject *type, *cause, *traceback;
    PyErr_Fetch(&type, &cause, &traceback);
    PyErr_NormalizeException(&type, &cause, &traceback);
    pk_error error;
    pk_refuse(&error, kernel, layout, position, "cannot be read");
    PyErr_Format(PyExc_TypeError, "%s: %S", error.text, cause);
    Py_XDECREF(type);
    Py_XDECREF(cause);
    Py_XDECREF(traceback);
    return -1;
}

typedef int tensor_reader(PyObject *tensor, pk_tensor *to);

static int read_tensors(const pk_signature *kernel, const pk_layout *layout, PyObject *items,
                        tensor_reader *read, pk_tensor *to) {
    for (int i = 0; i < PySequence_Fast_GET_SIZE(items); i++) {
        PyObject *item = PySequence_Fast_GET_ITEM(items, i);
        if (item == Py_None) {
            to[i] = (pk_tensor){.data = NULL};
        } else {
            to[i].data = &to[i]; /* without data, any address says that the operand is present */
            if (read(item, &to[i]) < 0) return name_argument(kernel, layout, i);
        }
    }
    return 0;
}

/* The table says how to read a param. An int becomes a float, but a float never becomes an int. */
static int read_param(pk_argument_type type, PyObject *item, pk_param *to) {
    if (type == PK_FLOAT) {
        to->f = PyFloat_AsDouble(item);
        return to->f == -1 && PyErr_Occurred() ? -1 : 0;
    }
    if (type == PK_PROGRAM) {
        bool encoded = PyBytes_Check(item) && PyBytes_GET_SIZE(item) == sizeof(pk_program);
        to->program = encoded ? (const pk_program *)PyBytes_AS_STRING(item) : NULL;
        if (encoded || item == Py_None) return 0;
        PyErr_Format(PyExc_TypeError, "must be a Program, not %s", Py_TYPE(item)->tp_name);
        return -1;
    }
    bool numpy_bool = type == PK_FLAG && !PyLong_Check(item) && PyArray_IsScalar(item, Bool);
    to->i = numpy_bool ? PyObject_IsTrue(item) : PyLong_AsLongLong(item);
    return to->i == -1 && PyErr_Occurred() ? -1 : 0;
}

static int read_params(const pk_signature *kernel, const pk_layout *layout, PyObject *items,
                       pk_param *to) {
    for (int i = 0; i < PySequence_Fast_GET_SIZE(items); i++)
        if (read_param(pk_argument_at(layout, i)->type, PySequence_Fast_GET_ITEM(items, i), &to[i]))
            return name_argument(kernel, layout, i);
    return 0;
}

/* Fills in `to`, all but its kernel, and returns the id of T. On failure `to` holds no memory. */
static int read_call(PyObject *const *parts, tensor_reader *read, int *id, bound_call *to) {
    long number = PyLong_AsLong(parts[0]);
    *id = (int)number;
    const pk_signature *kernel = *id == number ? pk_signature_of(*id) : NULL;
    bool valid = kernel != NULL;
    for (int i = 1; i < 4; i++) valid &= PyTuple_Check(parts[i]) || PyList_Check(parts[i]);
    if (!valid) {
        PyErr_SetString(PyExc_TypeError, "expected a kernel id, outs, ins and params");
        return -1;
    }
    pk_call *call = &to->call;
    *call = (pk_call){.n_out = (int)PySequence_Fast_GET_SIZE(parts[1]),
                      .n_in = (int)PySequence_Fast_GET_SIZE(parts[2]),
                      .n_param = (int)PySequence_Fast_GET_SIZE(parts[3])};
    pk_layout layouts[PK_GROUP_COUNT];
    pk_error error;
    if (!pk_lay_out(kernel, call, layouts, &error)) return raise_refusal(&error);

    size_t n_tensors = (size_t)call->n_out + (size_t)call->n_in;
    pk_tensor *outs =
        PyMem_Malloc(n_tensors * sizeof(pk_tensor) + call->n_param * sizeof(pk_param));
    if (!outs) {
        PyErr_NoMemory();
        return -1;
    }
    pk_tensor *ins = outs + call->n_out;
    pk_param *params = (pk_param *)(outs + n_tensors);
    call->out = outs, call->in = ins, call->param = params, to->storage = outs;
    int dtype = -1;
    if (read_tensors(kernel, &layouts[PK_GROUP_out], parts[1], read, outs) == 0 &&
        read_tensors(kernel, &layouts[PK_GROUP_in], parts[2], read, ins) == 0 &&
        read_params(kernel, &layouts[PK_GROUP_param], parts[3], params) == 0 &&
        (dtype = pk_check(kernel, call, layouts, &error)) < 0)
        raise_refusal(&error);
    if (dtype < 0) PyMem_Free(outs);
    return dtype;
}

int bind_call_on(int isa, PyObject *const *parts, int threads, bool with_data, bound_call *to) {
    int id, dtype = read_call(parts, with_data ? read_tensor : read_layout, &id, to);
    if (dtype < 0) return -1;
    to->call.threads = threads;
    if ((to->kernel = pk_build(isa, id, dtype))) return 0;
    release_call(to);
    PyErr_Format(PyExc_ValueError, "this CPU has no ISA number %d", isa);
    return -1;
}

int check_call(PyObject *const *parts) {
    bound_call bound;
    int id, dtype = read_call(parts, read_dtype, &id, &bound);
    if (dtype >= 0) release_call(&bound);
    return dtype;
}

void release_call(bound_call *bound) {
    PyMem_Free(bound->storage);
}

size_t scratch_bytes(const bound_call *bound) {
    return bound->kernel->scratch ? bound->kernel->scratch(&bound->call) : 0;
}
