"""Engines hold the data and run the kernels; nothing above this layer touches either."""
