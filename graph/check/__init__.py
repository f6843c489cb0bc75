"""The lifetime checker behind `Builder(check=True)`. With it off, none of this code runs.

It raises a GraphError, before the pass changes any state, at:

- a step block that a custom node keeps and did not save. Pinned, exempt and adopted blocks are safe
  to keep, and so are inputs unless `needs_inputs` is false;
- a NaN in a node's output or gradient;
- an infinite loss or leaf gradient, or an overflow that reaches another output or lasting state;
- a saved array that changes before backward.

Poison is told from other NaNs by its bits, which a CPU's arithmetic and casts pass on. A GPU's
arithmetic and rounding to bfloat16 make a new NaN, and a comparison gives none at all.

A block that a node both saves and keeps in a field is poisoned before that node's next forward, so
that a read of the field shows. A plain `reset()` in between lets the bytes be reused, which can
hide the mistake, while `reset(retain=True)` does not.

A compiled step makes the same checks, in Python after each node. It misses only a kept input that
lies in the plan's workspace. What an optimizer writes is checked when the next forward reads it.
"""
