/* The kernel table: every kernel's name, arguments, meaning and traits. It gives each C kernel its
 * struct of named arguments (kernel_args.h), every launch on every engine is checked against it
 * (check.c), and Python reads it through the binding (graph/engines/kernels.py).
 *
 *   KERNEL(name, engines, dtypes, arguments, traits...)
 *
 * engines    EVERY_ENGINE, or CPU_ONLY for a fused kernel that only the native engine has. The
 *            others then run the definition of the op that would launch it.
 * dtypes     what T may be in a launch: FLOATS, FLOATS_OR_INT64, ONLY_INT64 or ONLY_FLOAT64.
 * arguments  OUT and IN are tensors. Their dtype is T, FLOAT64, FLOATS, INT64, BOOLEAN, ANY_FLOAT
 *            or ANY_DTYPE, which `|` may join to these marks:
 *              OPTIONAL  it may be None;
 *              NARROW    where T is float32 it may be bfloat16, whatever the other operands are.
 *                        The kernel computes as if in float32, and rounds an output once;
 *              IN_PLACE  it may be the same memory as the first output, if their layouts are equal;
 *              ADDEND    the kernel adds it to the first output, as that would be stored, so the
 *                        compiler may put there the other operand of an addition that follows.
 *            INT, FLOAT, FLAG, MODE (of shared/modes.h) and PROGRAM are params.
 *            A run of EACH_OUT, EACH_IN or EACH_FLAG repeats, as a whole, any number of times.
 * traits     fields of pk_signature in signatures.h, such as `.updates = true`.
 *
 * Unless a row says otherwise, tensors are contiguous, outputs are written whole and never read,
 * and any axis may be empty.
 *
 * The includer defines KERNEL, TENSOR, TENSOR_LIST, PARAM and FLAG_LIST. */

// clang-format off
#include "kernel_table_begin.h"

/* ---- Primitives: an engine that has these can run every op. ---- */

/* Runs a program on every element, and T is the program's dtype. Inputs broadcast to the one shape
 * of the outputs. Any strides. */
KERNEL(map, EVERY_ENGINE, FLOATS_OR_INT64,
       EACH_OUT(outs, ANY_DTYPE) EACH_IN(ins, ANY_DTYPE) PROGRAM(program),
       .primitive = true, .elementwise = true, .cheap_to_repeat = true, .strided_rows = true)

/* out[i] = start + i * step. */
KERNEL(arange, EVERY_ENGINE, ONLY_INT64, OUT(out, T) INT(start) INT(step), .primitive = true)

/* out[i] is the 24-bit random number of element i, in row-major order. key is (seed, counter).
 * The number depends on key, stream and i alone, in the same way on every engine. */
KERNEL(random_bits, EVERY_ENGINE, ONLY_INT64, OUT(out, T) IN(key, INT64) INT(stream),
       .primitive = true, .cheap_to_repeat = true)

/* a (..., m, k) @ b (..., k, n), with any strides; leading axes broadcast. Each element is one
 * chain of fused multiply-adds from zero, in the order of k. With a program, the product is its
 * first input, the extras (as in map) are the others, and outs are its outputs; without one there
 * is one out. Outs have unit stride in their last axis, and the first is T or narrow. No out
 * overlaps any input. */
KERNEL(matmul, EVERY_ENGINE, FLOATS,
       EACH_OUT(outs, ANY_DTYPE) IN(a, T | NARROW) IN(b, T | NARROW) EACH_IN(extras, ANY_DTYPE)
       PROGRAM(program),
       .primitive = true, .takes_epilogue = true, .strided_rows = true,
       .continued_by = "matmul_accumulate")

/* x (outer, n, inner), any strides -> out (outer, inner). SUM divides by divisor, which is 1 for
 * int64. NaN propagates. A result depends only on its n values and their order. */
KERNEL(reduce, EVERY_ENGINE, FLOATS_OR_INT64,
       OUT(out, T | NARROW) IN(x, T | NARROW) MODE(kind, reduce_kind) FLOAT(divisor),
       .primitive = true, .by_rows = true)

/* out[o, j, i] = x[o, indices[o, j, i], i], for x (outer, n, inner). The inputs have any strides.
 * An index from -n to -1 counts from the end. */
KERNEL(gather, EVERY_ENGINE, FLOATS_OR_INT64,
       OUT(out, T | NARROW) IN(indices, INT64) IN(x, T | NARROW),
       .primitive = true, .checks = "index", .by_rows = true)

/* Scatter-add: dx[o, indices[o, j, i], i] += g[o, j, i], in the order of j. The inputs have any
 * strides. */
KERNEL(gather_grad, EVERY_ENGINE, FLOATS_OR_INT64, OUT(dx, T) IN(indices, INT64) IN(g, T | NARROW),
       .primitive = true, .updates = true, .checks = "index", .by_rows = true)

/* out[o, indices[o, j, i], i] = values[o, j, i], in the order of j, so that the last of equal
 * indices wins. It touches no other element of out, and none if any index is bad. An index from -n
 * to -1 counts from the end with `from_end`, and is bad without it. Any strides. */
KERNEL(scatter, EVERY_ENGINE, FLOATS_OR_INT64,
       OUT(out, T | NARROW) IN(indices, INT64) IN(values, T | NARROW) FLAG(from_end),
       .primitive = true, .updates = true, .checks = "index", .by_rows = true)

/* A prefix scan along the middle axis of x (outer, n, inner), or with `reverse` from its end. Each
 * result is x times the result before it for PRODUCT, and x plus that result for SUM. A SUM may
 * have weights (outer, n - 1, inner), where weight j multiplies the result that passes between
 * elements j and j + 1. Floats are carried in float64, with no fused multiply-add, and int64 wraps.
 * The inputs have any strides. */
KERNEL(cumulate, EVERY_ENGINE, FLOATS_OR_INT64,
       OUT(out, T) IN(x, T) IN(weights, T | OPTIONAL) MODE(kind, cumulate_kind) FLAG(reverse),
       .primitive = true, .by_rows = true)

/* indices (outer, k, inner), for k <= n, is the start of the permutation that sorts x
 * (outer, n, inner) along its middle axis. Equal values keep their order, and -0 equals 0. NaNs
 * come last in either direction, unless `nan_first`. x has any strides. */
KERNEL(sort, EVERY_ENGINE, FLOATS_OR_INT64,
       OUT(indices, INT64) IN(x, T) FLAG(descending) FLAG(nan_first),
       .primitive = true, .by_rows = true)

/* ---- Fused kernels along rows ---- */

/* c (m, n) += a (m, k) @ b (k, n), where each element's chain starts from its value in c. So a
 * product that is taken in ranges of k has the bits of one matmul. Strides are as in matmul. */
KERNEL(matmul_accumulate, EVERY_ENGINE, FLOATS, OUT(c, T) IN(a, T | NARROW) IN(b, T | NARROW),
       .updates = true)

/* Over the rows of x (rows, n). PLAIN is softmax, LOG is log_softmax, and for LOGSUMEXP y is
 * (rows,). */
KERNEL(softmax, EVERY_ENGINE, FLOATS,
       OUT(y, T | NARROW) IN(x, T | NARROW | IN_PLACE) MODE(kind, softmax_kind),
       .by_rows = true)

/* `saved` is y, or x for LOGSUMEXP. */
KERNEL(softmax_grad, EVERY_ENGINE, FLOATS,
       OUT(dx, T | NARROW) IN(g, T | NARROW | IN_PLACE) IN(saved, T | NARROW)
       MODE(kind, softmax_kind),
       .by_rows = true)

/* x (rows, n); weight and bias (n,); stats (rows, 2) holds mean and 1 / sqrt(variance + eps).
 * Without `center` the mean is taken as zero, which makes it RMS norm. */
KERNEL(norm, EVERY_ENGINE, FLOATS,
       OUT(y, T | NARROW) OUT(stats, T) IN(x, T | NARROW) IN(weight, T | NARROW | OPTIONAL)
       IN(bias, T | NARROW | OPTIONAL) FLOAT(eps) FLAG(center),
       .cheap_to_repeat = true)

/* `addend` (rows, n) is the gradient that a residual connection brings. */
KERNEL(norm_grad, EVERY_ENGINE, FLOATS,
       OUT(dx, T | NARROW | OPTIONAL) OUT(dweight, T | NARROW | OPTIONAL)
       OUT(dbias, T | NARROW | OPTIONAL)
       IN(g, T | NARROW | IN_PLACE) IN(x, T | NARROW) IN(weight, T | NARROW | OPTIONAL) IN(stats, T)
       IN(addend, T | NARROW | OPTIONAL | IN_PLACE | ADDEND) FLAG(center))

/* logits (rows, n), targets (rows,). loss is (rows,) for NONE, and () otherwise. stats (rows, 2)
 * holds each row's max and the log of its shifted sum. count () is the number of targets that are
 * not ignored. */
KERNEL(cross_entropy, EVERY_ENGINE, FLOATS,
       OUT(loss, T | NARROW) OUT(stats, T) OUT(count, INT64) IN(logits, T | NARROW) IN(targets, INT64)
       INT(ignore_index) MODE(reduction, loss_reduction),
       .checks = "target", .by_rows = true)

/* g has the shape of the loss. */
KERNEL(cross_entropy_grad, EVERY_ENGINE, FLOATS,
       OUT(dlogits, T | NARROW) IN(logits, T | NARROW | IN_PLACE) IN(targets, INT64) IN(stats, T)
       IN(count, INT64) IN(g, T | NARROW) INT(ignore_index) MODE(reduction, loss_reduction),
       .by_rows = true)

/* Over the rows of x (rows, n), n a power of two. For half = 1, 2, 4...: each pair (a, b) that is
 * half apart becomes (a + b, a - b). Last, every element is multiplied by scale. */
KERNEL(hadamard, EVERY_ENGINE, FLOATS, OUT(y, T) IN(x, T | IN_PLACE) FLOAT(scale))

/* ---- Fused kernels of sequence models ---- */

/* An LSTM if there is a c, and else a GRU, with PyTorch's order of gates. inputs (time, batch,
 * gates * n) are the gates' terms that do not depend on the state, weight is (gates * n, n), and h
 * and c are (batch, n). Only a GRU has a bias. hs (time + 1, batch, n) gets h and then the h after
 * each time; with `reverse`, time runs backward and h comes last. Where mask (time, batch) is false
 * the state stays as it was. For backward, `gates` gets the activations and `extra` (time, batch,
 * n) gets an LSTM's previous c, or the state's term of a GRU's last gate. */
KERNEL(recurrence, EVERY_ENGINE, FLOATS,
       OUT(gates, T | OPTIONAL) OUT(extra, T | OPTIONAL) OUT(hs, T) OUT(last_c, T | OPTIONAL)
       IN(inputs, T | IN_PLACE) IN(weight, T) IN(bias, T | OPTIONAL) IN(h, T) IN(c, T | OPTIONAL)
       IN(mask, BOOLEAN | OPTIONAL) FLAG(reverse))

/* gs (time, batch, n) is the gradient of the h after each time, and gh and gc are those of the last
 * state. dproducts is the gradient of a GRU's h @ weight.T; an LSTM's is dinputs. */
KERNEL(recurrence_grad, EVERY_ENGINE, FLOATS,
       OUT(dinputs, T) OUT(dproducts, T | OPTIONAL) OUT(dh, T) OUT(dc, T | OPTIONAL)
       IN(gates, T | IN_PLACE) IN(extra, T) IN(hs, T) IN(weight, T) IN(gs, T) IN(gh, T)
       IN(gc, T | OPTIONAL) IN(mask, BOOLEAN | OPTIONAL) FLAG(reverse))

/* y = x / (1 - p) where kept, else x * 0. An element is kept if its number from random_bits is at
 * least p * 2^24, rounded to the nearest integer. */
KERNEL(dropout, EVERY_ENGINE, FLOATS,
       OUT(y, T | NARROW) IN(x, T | NARROW | IN_PLACE) IN(key, INT64) FLOAT(p) INT(stream),
       .cheap_to_repeat = true)

#define ATTENTION_OPTIONS                                                                          \
    IN(mask, BOOLEAN | OPTIONAL) IN(bias, T | NARROW | OPTIONAL) IN(key, INT64 | OPTIONAL)         \
    INT(heads) INT(kv_heads) FLAG(causal) FLOAT(scale) FLOAT(p) INT(stream)

/* q (batch, queries, heads * dim), k (batch, keys, kv_heads * dim), v (batch, keys,
 * kv_heads * vdim). Each run of heads / kv_heads heads shares one head of k and v. mask and bias
 * are (batch, heads, queries, keys). A score is scale * q . k + bias, and a key is hidden where
 * mask is false or bias is -inf. stats (batch, heads, queries, 2) is the same on the CPU and CUDA,
 * and NumPy leaves it zero. mask has any strides, and the floats but stats need unit stride only in
 * their last axis. key, p and stream are dropout's, over a tensor of the mask's shape. */
KERNEL(attention, EVERY_ENGINE, FLOATS,
       OUT(out, T | NARROW) OUT(stats, T) IN(q, T | NARROW) IN(k, T | NARROW) IN(v, T | NARROW)
       ATTENTION_OPTIONS)

KERNEL(attention_grad, EVERY_ENGINE, FLOATS,
       OUT(dq, T | NARROW) OUT(dk, T | NARROW) OUT(dv, T | NARROW) OUT(dbias, T | OPTIONAL)
       IN(g, T | NARROW) IN(q, T | NARROW) IN(k, T | NARROW) IN(v, T | NARROW) IN(stats, T)
       ATTENTION_OPTIONS,
       .strided_rows = true)

#undef ATTENTION_OPTIONS

/* out[i] = table[ids[i]], for ids (n,) and table (rows, width). */
KERNEL(embedding, EVERY_ENGINE, FLOATS, OUT(out, T | NARROW) IN(ids, INT64) IN(table, T | NARROW),
       .checks = "id")

/* dtable[ids[i]] += g[i], in the order of i. */
KERNEL(embedding_grad, EVERY_ENGINE, FLOATS, OUT(dtable, T) IN(ids, INT64) IN(g, T | NARROW),
       .updates = true, .checks = "id")

/* ---- Fused kernels of images ---- */

#define WINDOW INT(stride_h) INT(stride_w) INT(top) INT(left) INT(dilation_h) INT(dilation_w)

/* x (batch, groups * ins, h, w), weight (groups * outs, ins, kh, kw), bias (groups * outs,).
 * y[n, o, i, j] = bias[o] + the sum over c, a, b of weight[o, c, a, b] * x[n, o / outs * ins + c,
 * i * stride_h + a * dilation_h - top, j * stride_w + b * dilation_w - left], with x zero outside
 * its bounds. y's shape implies the padding below and to the right. Only the batch may be empty,
 * and no sum's order depends on it, except in the weight's gradient. */
KERNEL(conv2d, EVERY_ENGINE, FLOATS,
       OUT(y, T) IN(x, T) IN(weight, T) IN(bias, T | OPTIONAL) WINDOW INT(groups))
KERNEL(conv2d_dx, EVERY_ENGINE, FLOATS, OUT(dx, T) IN(g, T) IN(weight, T) WINDOW INT(groups))
KERNEL(conv2d_dw, EVERY_ENGINE, FLOATS, OUT(dweight, T) IN(g, T) IN(x, T) WINDOW INT(groups))

/* x (planes, h, w) -> y (planes, oh, ow), where only planes may be empty. Windows lie as in conv2d,
 * and only their elements inside x count. MAX is -inf of no elements, and propagates NaN. The
 * others divide the sum: DIVISOR by divisor, INSIDE by the count of elements inside x, and PADDED
 * by the count inside x and its padding of top and left on both sides. ADAPTIVE is the mean of rows
 * floor(i * h / oh) up to ceil((i + 1) * h / oh), and of columns likewise, and ignores the other
 * params. Only MAX has a dilation other than 1. */
KERNEL(pool2d, EVERY_ENGINE, FLOATS,
       OUT(y, T) IN(x, T) MODE(kind, pool_kind) INT(size_h) INT(size_w) WINDOW INT(divisor))

/* Only MAX has x. A window's gradient goes to its last NaN, or else to its first maximum, in
 * row-major order. An element adds up its windows' gradients in a fixed order. */
KERNEL(pool2d_grad, EVERY_ENGINE, FLOATS,
       OUT(dx, T) IN(g, T) IN(x, T | OPTIONAL)
       MODE(kind, pool_kind) INT(size_h) INT(size_w) WINDOW INT(divisor))

#undef WINDOW

/* x (outer, channels, inner), not empty -> each channel's mean and biased variance. */
KERNEL(batch_stats, EVERY_ENGINE, FLOATS, OUT(mean, T) OUT(variance, T) IN(x, T | NARROW))

/* g and x are as above, but may be empty; the others are (channels,). With z = (x - mean) * rstd,
 * and sums over a channel's n elements: dbias = sum(g), dweight = sum(g * z), and
 * dx = (g - dbias / n - z * dweight / n) * scale. */
KERNEL(batch_norm_grad, EVERY_ENGINE, FLOATS,
       OUT(dx, T | NARROW | OPTIONAL) OUT(dweight, T | OPTIONAL) OUT(dbias, T | OPTIONAL)
       IN(g, T | NARROW | IN_PLACE) IN(x, T | NARROW) IN(mean, T) IN(rstd, T) IN(scale, T))

/* ---- Fused kernels over many tensors ---- */

/* targets[i] += sources[i] where adds[i], and else targets[i] = sources[i]. */
KERNEL(accumulate, EVERY_ENGINE, FLOATS,
       EACH_OUT(targets, T | NARROW) EACH_IN(sources, T | NARROW) EACH_FLAG(adds),
       .updates = true, .separable = true)

/* total () is the sum of the squares of every element. */
KERNEL(sum_squares, EVERY_ENGINE, ONLY_FLOAT64, OUT(total, T) EACH_IN(tensors, ANY_FLOAT))

/* The bits of sum_squares, where a tensor (n, width) that has rows (n,) stands for a table of zeros
 * whose row rows[i] is its row i. They are not negative and never fall, and of equal ones only the
 * last counts. */
KERNEL(sum_row_squares, CPU_ONLY, ONLY_FLOAT64,
       OUT(total, T) EACH_IN(tensors, ANY_FLOAT) EACH_IN(rows, INT64 | OPTIONAL))

/* One update of all parameters, as PyTorch's. max_v, the largest v so far, makes it AMSGrad. steps
 * () count the updates, and may be floats, as PyTorch's are. hyper is (lr, weight_decay,
 * max_grad_norm, beta1, beta2, eps). With squares, the total from sum_squares, gradients count as
 * scaled by min(1, max_grad_norm / (sqrt(squares) + 1e-6)). If coupled, the decay joins the
 * gradient, as in Adam. With a master, the update starts from each element of it that rounds to the
 * parameter's as a bfloat16, and from the parameter elsewhere. It writes the result to both. */
KERNEL(adamw, EVERY_ENGINE, FLOATS,
       EACH_OUT(parameters, T | NARROW) EACH_OUT(masters, T | OPTIONAL)
       EACH_OUT(m, T) EACH_OUT(v, T) EACH_OUT(max_v, T | OPTIONAL)
       EACH_OUT(steps, INT64 | FLOATS) EACH_IN(grads, T | NARROW) IN(hyper, FLOAT64)
       IN(squares, FLOAT64 | OPTIONAL) FLAG(maximize) FLAG(coupled) EACH_FLAG(decays),
       .updates = true, .separable = true)

/* Likewise, where hyper is (lr, weight_decay, max_grad_norm, momentum, dampening, nesterov). */
KERNEL(sgd, EVERY_ENGINE, FLOATS,
       EACH_OUT(parameters, T | NARROW) EACH_OUT(masters, T | OPTIONAL)
       EACH_OUT(buffers, T | OPTIONAL) EACH_OUT(steps, INT64)
       EACH_IN(grads, T | NARROW) IN(hyper, FLOAT64) IN(squares, FLOAT64 | OPTIONAL)
       FLAG(maximize) EACH_FLAG(decays),
       .updates = true, .separable = true)

#include "kernel_table_end.h"
// clang-format on
