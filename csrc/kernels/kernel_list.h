/* Every kernel. The includer defines KERNEL(name). */
KERNEL(map)
KERNEL(arange)
KERNEL(matmul)
