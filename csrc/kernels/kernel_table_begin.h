/* Spells the words of kernel_table.h in the four macros that its includer defines:
 * TENSOR(group, name, marks), TENSOR_LIST(group, name, marks), PARAM(name, type, C type, member of
 * pk_param, mode) and FLAG_LIST(name). */
#define OUT(name, marks) TENSOR(out, name, marks)
#define IN(name, marks) TENSOR(in, name, marks)
#define EACH_OUT(name, marks) TENSOR_LIST(out, name, marks)
#define EACH_IN(name, marks) TENSOR_LIST(in, name, marks)
#define INT(name) PARAM(name, PK_INT, int64_t, i, NULL)
#define FLOAT(name) PARAM(name, PK_FLOAT, double, f, NULL)
#define FLAG(name) PARAM(name, PK_FLAG, bool, i, NULL)
#define MODE(name, mode) PARAM(name, PK_MODE, pk_##mode, i, &mode)
#define PROGRAM(name) PARAM(name, PK_PROGRAM, const pk_program *, program, NULL)
#define EACH_FLAG(name) FLAG_LIST(name)
