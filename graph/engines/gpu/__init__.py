"""What the CUDA and wgpu engines share.

Kernels, copies and poison go in order through one queue. A compiled step is one submission or one
CUDA graph, into which a scan of up to 65,536 launches is unrolled. The learning rate, step counts
and the random counter lie in device memory, so that they can change with no new plan. Parameters,
gradients and optimizer state lie outside the arena, and do not count towards its capacity.
"""
