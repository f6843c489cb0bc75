/* The Python stack behind a block or a pin. It is read at every allocation, so it is first reduced
 * to a hash, and is turned into Python objects only when that hash is new. */
#include "arena_shim.h"

static PyObject *stack_path_rules, *stack_inherited;

/* The user's line is kept with this many frames of libraries that it called, and of its callers. */
enum { MAX_CALLED = 32, MAX_CALLERS = 15, CACHED_FILES = 256 };

typedef struct {
    uint64_t hash;
    int count;
    bool has_site;
    PyObject *module; /* borrowed, as are `inherited` and the frames' code */
    PyObject *inherited;
    struct {
        PyCodeObject *code;
        int instruction;
        bool library;
    } frames[MAX_CALLED + 1 + MAX_CALLERS];
} reading;

/* The rule with the longest prefix decides, and of two equal ones the later. */
static bool rules_say_library(PyObject *file) {
    Py_ssize_t longest = 0;
    bool library = false;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(stack_path_rules); i++) {
        PyObject *rule = PyList_GET_ITEM(stack_path_rules, i), *prefix = PyTuple_GET_ITEM(rule, 0);
        if (PyUnicode_GET_LENGTH(prefix) < longest ||
            PyUnicode_Tailmatch(file, prefix, 0, PY_SSIZE_T_MAX, -1) != 1)
            continue;
        longest = PyUnicode_GET_LENGTH(prefix);
        library = PyTuple_GET_ITEM(rule, 1) == Py_True;
    }
    return library;
}

static inline uint64_t mix(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * 0x9E3779B97F4A7C15u;
    return hash ^ hash >> 32;
}

/* Rules are only ever added, so their count tells whether a cached answer still holds. */
static bool is_library(PyObject *file) {
    static struct {
        PyObject *file;
        Py_ssize_t rules;
        bool library;
    } cache[CACHED_FILES];
    size_t at = mix(0, (uintptr_t)file) % CACHED_FILES;
    if (cache[at].file != file || cache[at].rules != PyList_GET_SIZE(stack_path_rules)) {
        Py_XSETREF(cache[at].file, Py_NewRef(file));
        cache[at].rules = PyList_GET_SIZE(stack_path_rules);
        cache[at].library = rules_say_library(file);
    }
    return cache[at].library;
}

/* The path of the module that a frame of `module_call` is calling, or NULL if it has none. */
static PyObject *module_called_in(PyFrameObject *frame, PyObject *paths) {
    static PyObject *name;
    if (!name && !(name = PyUnicode_InternFromString("self"))) return NULL;
    PyObject *locals = PyFrame_GetLocals(frame);
    PyObject *module = locals ? PyObject_GetItem(locals, name) : NULL;
    PyObject *id = module ? PyLong_FromVoidPtr(module) : NULL;
    PyObject *path = id ? PyDict_GetItemWithError(paths, id) : NULL;
    Py_XDECREF(id);
    Py_XDECREF(module);
    Py_XDECREF(locals);
    return path;
}

static int read_stack(const Heap *heap, reading *out) {
    PyObject *module_call = heap && heap->module_call != Py_None ? heap->module_call : NULL;
    int room = MAX_CALLED;
    out->hash = (uint64_t)PyList_GET_SIZE(stack_path_rules);
    out->count = 0;
    out->has_site = false;
    out->module = NULL;
    PyFrameObject *frame = (PyFrameObject *)Py_XNewRef(PyEval_GetFrame());
    while (frame && (!out->has_site || room || (module_call && !out->module))) {
        PyCodeObject *code = PyFrame_GetCode(frame);
        Py_DECREF(code); /* the frame keeps it */
        if ((PyObject *)code == module_call && !out->module) {
            out->module = module_called_in(frame, heap->module_paths);
            if (!out->module && PyErr_Occurred()) break;
        }
        bool library = is_library(code->co_filename);
        if (!library && !out->has_site) {
            out->has_site = true;
            room = 1 + MAX_CALLERS;
        }
        if (room) {
            int at = out->count++, instruction = PyFrame_GetLasti(frame);
            out->frames[at].code = code;
            out->frames[at].instruction = instruction;
            out->frames[at].library = library;
            out->hash = mix(mix(out->hash, (uintptr_t)code), (uint64_t)instruction);
            room--;
        }
        Py_SETREF(frame, PyFrame_GetBack(frame));
    }
    Py_XDECREF(frame);
    if (!out->module && heap && heap->backward_thread == PyThread_get_thread_ident())
        out->module = heap->backward_module == Py_None ? NULL : heap->backward_module;
    out->inherited = NULL;
    if (!out->has_site) PyContextVar_Get(stack_inherited, NULL, &out->inherited);
    Py_XDECREF(out->inherited); /* the context keeps it */
    out->hash = mix(mix(out->hash, (uintptr_t)out->module), (uintptr_t)out->inherited);
    return PyErr_Occurred() ? -1 : 0;
}

/* (codes, lines, inherited, module). A line is an int32 in `lines`, inverted for a library's. The
 * tuple keeps alive every object whose address went into the hash. */
static PyObject *stack_object(const reading *it) {
    int32_t lines[MAX_CALLED + 1 + MAX_CALLERS];
    PyObject *codes = PyTuple_New(it->count);
    for (int i = 0; codes && i < it->count; i++) {
        int line = PyCode_Addr2Line(it->frames[i].code, it->frames[i].instruction);
        if (line < 0) line = 0;
        lines[i] = it->frames[i].library ? ~line : line;
        PyTuple_SET_ITEM(codes, i, Py_NewRef(it->frames[i].code));
    }
    return Py_BuildValue(
        "(Ny#OO)", codes, (const char *)lines, (Py_ssize_t)(it->count * (int)sizeof *lines),
        it->inherited ? it->inherited : Py_None, it->module ? it->module : Py_None);
}

int stack_label_id(Heap *heap, PyObject *label, uint32_t *id) {
    reading it;
    if (read_stack(heap, &it) < 0) return -1;
    PyObject *key = PyLong_FromUnsignedLongLong(it.hash);
    if (key && label != Py_None) Py_SETREF(key, PyTuple_Pack(2, key, label_key(label)));
    int found = key ? label_find(heap, key, id) : -1;
    if (found == 0) {
        PyObject *stack = stack_object(&it);
        found = stack ? label_add(heap, key, label, stack, id) : -1;
        Py_XDECREF(stack);
    }
    Py_XDECREF(key);
    return found < 0 ? -1 : 0;
}

int stack_enter_module_of(Heap *heap, uint32_t label) {
    PyObject *number = PyLong_FromLong(label);
    PyObject *stack = number ? PyDict_GetItemWithError(heap->sites, number) : NULL;
    Py_XDECREF(number);
    Py_XSETREF(heap->backward_module, stack ? Py_NewRef(PyTuple_GET_ITEM(stack, 3)) : NULL);
    heap->backward_thread = PyThread_get_thread_ident();
    return PyErr_Occurred() ? -1 : 0;
}

PyObject *stack_current(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    reading it;
    return read_stack(NULL, &it) < 0 ? NULL : stack_object(&it);
}

int stack_init(PyObject *module) {
    bool made = (stack_path_rules = PyList_New(0)) &&
                (stack_inherited = PyContextVar_New("inherited_stack", Py_None)) &&
                PyModule_AddObjectRef(module, "path_rules", stack_path_rules) == 0;
    return made ? PyModule_AddObjectRef(module, "inherited_stack", stack_inherited) : -1;
}
