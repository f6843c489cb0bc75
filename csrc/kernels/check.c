/* Checks a call against its kernel's row of the table. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "signatures.h"

static const char *const GROUP_NAMES[PK_GROUP_COUNT] = {"output", "input", "param"};

static void append_list(pk_error *error, const char *format, va_list values) {
    size_t used = strlen(error->text);
    vsnprintf(error->text + used, sizeof error->text - used, format, values);
}

__attribute__((format(printf, 2, 3))) static bool append(pk_error *error, const char *format, ...) {
    va_list values;
    va_start(values, format);
    append_list(error, format, values);
    va_end(values);
    return false;
}

static void begin(pk_error *error, const pk_signature *kernel) {
    snprintf(error->text, sizeof error->text, "%s: ", kernel->name);
}

bool pk_refuse(pk_error *error, const pk_signature *kernel, const pk_layout *layout, int position,
               const char *format, ...) {
    const pk_argument *argument = pk_argument_at(layout, position);
    begin(error, kernel);
    append(error, "%s %s", GROUP_NAMES[argument->group], argument->name);
    if (argument->repeated) append(error, "[%d]", (position - layout->before) / layout->repeated);
    append(error, " ");
    va_list values;
    va_start(values, format);
    append_list(error, format, values);
    va_end(values);
    return false;
}

static bool refuse_count(pk_error *error, const pk_signature *kernel, const pk_layout *layout,
                         pk_group group, int given) {
    begin(error, kernel);
    append(error, "its %ss are (", GROUP_NAMES[group]);
    for (int i = 0; i < layout->before + layout->repeated + layout->after; i++) {
        const pk_argument *argument = &layout->arguments[i];
        append(error, "%s%s%s", i ? ", " : "", argument->repeated ? "*" : "", argument->name);
    }
    return append(error, "), but the launch has %d", given);
}

/* A kernel's lists of outputs, inputs and flags must repeat equally often, unless it takes a
 * program, which says how many tensors it has. */
static bool repeats_agree(const pk_signature *kernel, const pk_layout *layouts, pk_error *error) {
    if (kernel->elementwise || kernel->takes_epilogue) return true;
    const pk_layout *first = NULL;
    for (const pk_layout *it = layouts; it < layouts + PK_GROUP_COUNT; it++) {
        if (!it->repeated) continue;
        if (!first) first = it;
        if (it->repeats == first->repeats) continue;
        begin(error, kernel);
        return append(error, "the launch has %d of %s but %d of %s", first->repeats,
                      first->arguments[first->before].name, it->repeats,
                      it->arguments[it->before].name);
    }
    return true;
}

bool pk_lay_out(const pk_signature *kernel, const pk_call *call, pk_layout *layouts,
                pk_error *error) {
    const int lengths[PK_GROUP_COUNT] = {call->n_out, call->n_in, call->n_param};
    const pk_argument *next = kernel->arguments, *end = next + kernel->n_arguments;
    for (pk_group group = 0; group < PK_GROUP_COUNT; group++) {
        pk_layout it = {.arguments = next};
        for (; next < end && next->group == group; next++) {
            if (next->repeated)
                it.repeated++;
            else if (it.repeated)
                it.after++;
            else
                it.before++;
        }
        int rest = lengths[group] - it.before - it.after;
        if (it.repeated) it.repeats = rest / it.repeated;
        if (rest < 0 || rest != it.repeats * it.repeated)
            return refuse_count(error, kernel, &it, group, lengths[group]);
        layouts[group] = it;
    }
    return repeats_agree(kernel, layouts, error);
}

static bool has_dtype(unsigned dtypes, int dtype) {
    return dtype >= 0 && dtype < PK_DTYPE_COUNT && dtypes >> dtype & 1;
}

/* Ends an error with "float32 or float64, not int64". */
static bool append_dtypes(pk_error *error, unsigned allowed, int given) {
    const char *separator = "";
    for (int dtype = 0; dtype < PK_DTYPE_COUNT; dtype++) {
        if (!has_dtype(allowed, dtype)) continue;
        append(error, "%s%s", separator, pk_dtypes[dtype].name);
        separator = " or ";
    }
    if (has_dtype(PK_DTYPE_BITS, given)) return append(error, ", not %s", pk_dtypes[given].name);
    return append(error, ", not the unknown dtype %d", given);
}

/* These dtypes, and the narrow floats that compute in one of them. */
static unsigned with_narrow(unsigned dtypes) {
    for (int dtype = 0; dtype < PK_DTYPE_COUNT; dtype++)
        if (pk_dtypes[dtype].is_float && has_dtype(dtypes, pk_dtypes[dtype].compute))
            dtypes |= 1u << dtype;
    return dtypes;
}

/* `shared` has a bit for each dtype that T may still be. The first tensor of dtype T decides. */
static bool check_tensors(const pk_signature *kernel, const pk_layout *layout,
                          const pk_tensor *tensors, int count, unsigned *shared, pk_error *error) {
    for (int i = 0; i < count; i++) {
        unsigned marks = pk_argument_at(layout, i)->marks;
        if (!tensors[i].data) {
            if (marks & PK_OPTIONAL) continue;
            return pk_refuse(error, kernel, layout, i, "is not optional");
        }
        unsigned allowed = marks & PK_SHARED_DTYPE ? *shared : marks;
        if (marks & PK_NARROW && !has_dtype(allowed, tensors[i].dtype))
            allowed = with_narrow(allowed);
        if (!has_dtype(allowed, tensors[i].dtype)) {
            bool is_settled = marks & PK_SHARED_DTYPE && *shared != kernel->dtypes;
            pk_refuse(error, kernel, layout, i, "must%s be ",
                      is_settled ? ", like the operands before it," : "");
            return append_dtypes(error, allowed, tensors[i].dtype);
        }
        if (marks & PK_SHARED_DTYPE) *shared = 1u << pk_dtypes[tensors[i].dtype].compute;
    }
    return true;
}

/* The program's dtype is T. An epilogue's first input is the kernel's own result. */
static bool check_program(const pk_signature *kernel, const pk_call *call, const pk_layout *layouts,
                          int position, unsigned *shared, pk_error *error) {
    const pk_layout *params = &layouts[PK_GROUP_param];
    const pk_program *program = call->param[position].program;
    int inputs = layouts[PK_GROUP_in].repeats + kernel->takes_epilogue, outputs = call->n_out;
    if (!program && !(kernel->takes_epilogue && inputs == 1 && outputs == 1))
        return pk_refuse(error, kernel, params, position,
                         "is missing, but the launch has %d inputs and %d outputs for it", inputs,
                         outputs);
    if (program && (program->n_inputs != inputs || program->n_outputs != outputs || !outputs))
        return pk_refuse(error, kernel, params, position,
                         "has %d inputs and %d outputs, but the launch has %d and %d for it",
                         program->n_inputs, program->n_outputs, inputs, outputs);
    if (program && !has_dtype(*shared, program->dtype)) {
        pk_refuse(error, kernel, params, position, "must compute in ");
        return append_dtypes(error, *shared, program->dtype);
    }
    if (program) *shared = 1u << program->dtype;
    /* The first output holds the partial results before the epilogue runs, unless it is narrow. */
    if (kernel->takes_epilogue && !has_dtype(with_narrow(*shared), call->out[0].dtype)) {
        pk_refuse(error, kernel, &layouts[PK_GROUP_out], 0, "must be ");
        return append_dtypes(error, with_narrow(*shared), call->out[0].dtype);
    }
    return true;
}

static bool check_params(const pk_signature *kernel, const pk_call *call, const pk_layout *layouts,
                         unsigned *shared, pk_error *error) {
    const pk_layout *layout = &layouts[PK_GROUP_param];
    for (int i = 0; i < call->n_param; i++) {
        const pk_argument *argument = pk_argument_at(layout, i);
        if (argument->type == PK_PROGRAM && !check_program(kernel, call, layouts, i, shared, error))
            return false;
        if (argument->type != PK_FLAG && argument->type != PK_MODE) continue;
        long long value = call->param[i].i;
        int count = argument->mode ? argument->mode->count : 2;
        if (value < 0 || value >= count)
            return pk_refuse(error, kernel, layout, i, "must be a %s from 0 to %d, not %lld",
                             argument->mode ? argument->mode->name : "flag", count - 1, value);
    }
    return true;
}

int pk_check(const pk_signature *kernel, const pk_call *call, const pk_layout *layouts,
             pk_error *error) {
    unsigned shared = kernel->dtypes;
    if (!check_tensors(kernel, &layouts[PK_GROUP_out], call->out, call->n_out, &shared, error) ||
        !check_tensors(kernel, &layouts[PK_GROUP_in], call->in, call->n_in, &shared, error) ||
        !check_params(kernel, call, layouts, &shared, error))
        return -1;
    /* Several dtypes remain only if the lists of tensors are empty, and then any build will do. */
    return __builtin_ctz(shared);
}
