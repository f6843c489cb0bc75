"""The compiler: record -> passes -> plan -> replay, over the instructions of `ir.py`.

`update/` records what follows a backward pass. Three callers drive the pipeline: `step/` for a
compiled step, `leased.py` for `Graph.forward` and `backward`, and `function.py` for the backend of
`torch.compile`.
"""
