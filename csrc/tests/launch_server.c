/* Runs the launches that tests/support/remote_engine.py sends, so that Python can drive a build of
 * the kernels that it cannot load, such as one for another CPU.
 *
 * It first prints a line about its kernels. A request is a header and then a message of tensors,
 * params and the memory that they point to. A pointer is an offset into the message, or zero for
 * NULL. The reply is the message after the launch. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "signatures.h"

typedef struct {
    int64_t kernel, n_out, n_in, n_param, bytes;
} header;

static void require(bool condition, const char *failure) {
    if (condition) return;
    fprintf(stderr, "launch_server: %s\n", failure);
    exit(1);
}

static char *allocate(size_t bytes) {
    char *memory = aligned_alloc(64, (bytes / 64 + 1) * 64);
    require(memory, "out of memory");
    return memset(memory, 0xff, bytes);
}

static void launch(header request, char *message) {
    pk_tensor *tensors = (pk_tensor *)message;
    pk_param *params = (pk_param *)(tensors + request.n_out + request.n_in);
    pk_fault fault;
    pk_call call = {.out = tensors,
                    .in = tensors + request.n_out,
                    .param = params,
                    .n_out = (int)request.n_out,
                    .n_in = (int)request.n_in,
                    .n_param = (int)request.n_param,
                    .threads = 2,
                    .fault = &fault};
    const pk_signature *signature = pk_signature_of((int)request.kernel);
    pk_layout layouts[PK_GROUP_COUNT];
    pk_error error = {"there is no such kernel"};
    require(signature && pk_lay_out(signature, &call, layouts, &error), error.text);
    for (int i = 0; i < call.n_out + call.n_in; i++)
        if (tensors[i].data) tensors[i].data = message + (uintptr_t)tensors[i].data;
    for (int i = 0; i < call.n_param; i++)
        if (pk_argument_at(&layouts[PK_GROUP_param], i)->type == PK_PROGRAM && params[i].i)
            params[i].program = (const pk_program *)(message + params[i].i);

    const pk_kernel *kernel = pk_resolve_on(PK_DEFAULT_ISA, (int)request.kernel, &call, &error);
    require(kernel, error.text);
    call.scratch = allocate(kernel->scratch ? kernel->scratch(&call) : 0);
    require(kernel->run(&call) == PK_OK, "an index is out of range");
    free(call.scratch);
}

int main(void) {
    const pk_isa_traits *traits = pk_isa_traits_of(PK_DEFAULT_ISA);
    printf("%s %d %d\n", pk_isa(), traits->vector_bytes, traits->has_fma);
    header request;
    while (fflush(stdout) == 0 && fread(&request, sizeof request, 1, stdin) == 1) {
        char *message = allocate(request.bytes);
        require(fread(message, request.bytes, 1, stdin) == 1, "the message is cut short");
        launch(request, message);
        fwrite(message, request.bytes, 1, stdout);
        free(message);
    }
    return 0;
}
