"""Values, nodes, savers, the op registry, and the walker that runs a schedule of nodes."""
