/* Every kernel. The includer defines KERNEL(name). */
KERNEL(arange)
