/* Takes back the macros of kernel_table_begin.h and of the includer of kernel_table.h. */
#undef OUT
#undef IN
#undef EACH_OUT
#undef EACH_IN
#undef INT
#undef FLOAT
#undef FLAG
#undef MODE
#undef PROGRAM
#undef EACH_FLAG
#undef KERNEL
#undef TENSOR
#undef TENSOR_LIST
#undef PARAM
#undef FLAG_LIST
