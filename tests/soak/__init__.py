"""The long checks of `make soak`."""
