"""Golden hashes of every kernel and of short training runs, for `python -m graph.verify bits`."""
