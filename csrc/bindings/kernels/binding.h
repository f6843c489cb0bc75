/* Shared by the parts of graph.engines._kernels. It is a CPython module, not cffi, because a small
 * model's whole step costs about as much as a few dozen cffi calls. */
#ifndef PK_BINDING_H
#define PK_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#define NPY_TARGET_VERSION NPY_2_0_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL pk_numpy_api
#ifndef PK_MODULE_INIT
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "kernels.h"

/* A function as a PyMethodDef wants it, whatever its calling convention. */
#define AS_METHOD(function) (PyCFunction)(void (*)(void))(function)

/* When launches may run side by side, by the elements of their operands. Apart from the largest
 * launch they need LEAST_OVERLAP, to pay for starting a job. They may have MOST_OVERLAP for each
 * thread, beyond which they would evict each other from its cache. */
enum { LEAST_OVERLAP = 12000, MOST_OVERLAP = 1 << 18 };

/* A launch read from Python. It borrows the memory of its tensors and the bytes of its program. */
typedef struct {
    const pk_kernel *kernel;
    pk_call call;
    void *storage;
} bound_call;

int binding_init(void);

/* Names the class of tensors, whose fields are then read faster than those of other objects. */
int set_tensor_type(PyObject *type);
int read_tensor(PyObject *tensor, pk_tensor *to);
int read_pointer(PyObject *buffer, void **to);

/* NumPy's dtype for an id of the dtype table, as a borrowed reference. For bfloat16 it may be
 * NULL, with an exception. */
PyArray_Descr *numpy_dtype(int dtype);

/* Reads an index into ISAS, or None for the process's default. */
int read_isa(PyObject *given, int *to);

/* `parts` is (kernel id, outs, ins, params). A launch that does not fit the kernel table raises
 * TypeError. Without `with_data`, buffers need no address yet. */
int bind_call_on(int isa, PyObject *const *parts, int threads, bool with_data, bound_call *to);

/* Only checks a launch, on anything that has a `dtype`. Returns the id of the kernel's T, or -1. */
int check_call(PyObject *const *parts);

void release_call(bound_call *bound);
size_t scratch_bytes(const bound_call *bound);

/* Adds the tables of kernels, modes, dtypes, formulas and sizes to the module. */
int add_tables(PyObject *module);

/* block_sums(buffer, threads) gives two uint64 for each 64 KiB: the sum of its 32-bit words, and
 * the sum of each word times its index. */
PyObject *block_sums(PyObject *module, PyObject *args);

/* interrupts.c. Each needs the GIL. Ctrl-C is held only on the main thread, and only from
 * within a call that was entered here until that call has returned. */
int interrupts_init(void);
void interrupts_enter_call(void);
void interrupts_leave_call(void);
bool on_main_thread(void);
void hold_interrupts(void);

/* Holds Ctrl-C, and runs the handlers of earlier signals. Returns -1 if one of those raises. */
int begin_commit(void);
/* Holds Ctrl-C during one call of a function. */
PyObject *call_uninterrupted(PyObject *function, PyObject *argument);

extern PyTypeObject replay_type, guard_type, transaction_type;

#endif
