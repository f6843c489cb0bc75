"""The wgpu engine: WGSL kernels, on any GPU that has a Vulkan, Metal or Direct3D 12 driver."""
