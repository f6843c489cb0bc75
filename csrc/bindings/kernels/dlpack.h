/* Reads another library's tensors through DLPack's C exchange API, with no link to that library. */
#ifndef PK_DLPACK_H
#define PK_DLPACK_H

#include "binding.h"

/* DLPack's DLTensor. Its shape and strides, in elements, are borrowed until Python next runs. */
typedef struct {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

/* Returns 0, or -1 with an exception. */
typedef int (*dlpack_reader)(void *object, dlpack_tensor *to);

/* NULL, with an exception, if the type has none. */
dlpack_reader dlpack_reader_of(PyTypeObject *type);

PyObject *dlpack_view(PyObject *module, PyObject *tensor);
PyObject *dlpack_arguments(PyObject *module, PyObject *const *args, Py_ssize_t count);

extern PyTypeObject snapshot_type;

#endif
