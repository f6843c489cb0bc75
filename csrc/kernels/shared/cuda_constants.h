/* The sizes that the CUDA kernels and the Python code that launches them must agree on. The
 * includer defines CUDA_CONSTANT(name, value). */

CUDA_CONSTANT(WARP, 32)     /* threads in a warp */
CUDA_CONSTANT(THREADS, 256) /* threads in a block, unless a row is too short to use them all */

CUDA_CONSTANT(ROW_SPAN, 256)        /* consecutive elements of a row that go to one warp */
CUDA_CONSTANT(REDUCE_RADIX, 16)     /* values that one thread of a reduction folds */
CUDA_CONSTANT(MAP_PACK, 4)          /* elements of an elementwise program for each thread */
CUDA_CONSTANT(HADAMARD_CHUNK, 2048) /* elements that a block transforms in shared memory */
CUDA_CONSTANT(SORT_TILE, 1024)      /* elements that a block sorts in shared memory */

CUDA_CONSTANT(CONV_PHASES, 8) /* phases of a stride, along each axis, that one grid takes */
CUDA_CONSTANT(CONV_GROUPS, 8) /* groups of a depthwise convolution for each thread */
CUDA_CONSTANT(CONV_MAX_SPLITS, PK_CONV_MAX_SPLITS)
CUDA_CONSTANT(CONV_SPLIT_BYTES, PK_CONV_SPLIT_BYTES)

/* Mixing the key costs more than drawing for one element, so a thread draws for several. */
CUDA_CONSTANT(DROPOUT_PER_THREAD, 4)

/* In the same way, finding an element's channel costs more than its gradient in a batch norm. */
CUDA_CONSTANT(BATCH_NORM_PER_THREAD, 8)

/* Those of sums.h that size a grid. */
CUDA_CONSTANT(SUM_LANES, PK_SUM_LANES)
CUDA_CONSTANT(SUM_CHUNK, PK_SUM_CHUNK)
CUDA_CONSTANT(NORM_BLOCK_ROWS, PK_NORM_BLOCK_ROWS)

/* Kernels that go over a list of tensors in one launch, as the optimizers do. */
CUDA_CONSTANT(MULTI_TENSOR_MAX, 36)          /* tensors in a launch: its arguments must fit 4 KiB */
CUDA_CONSTANT(MULTI_TENSOR_ENTRY_BYTES, 104) /* the size of the struct that describes one tensor */
