"""What the CUDA and wgpu engines share."""
