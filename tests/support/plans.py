"""Checks a plan's memory from its instructions alone, sharing no code with the planner."""

from itertools import combinations

import numpy as np


def assert_sound(plan):
    trace, offsets, live = plan.trace, plan.offsets, {}
    moments = [trace.inputs]
    moments += [(*it.ins, *it.outs, it.scratch) for it in trace.instructions]
    moments.append(trace.outputs)
    for moment, operands in enumerate(moments):
        for t in operands:
            if getattr(t, "buffer", None) in offsets:
                live.setdefault(t.buffer, []).append(moment)
                reach = [(n - 1) * stride for n, stride in zip(t.shape, t.strides)]
                if t.size:
                    assert t.offset + sum(min(r, 0) for r in reach) >= 0
                    end = t.offset + sum(max(r, 0) for r in reach) + 1
                    assert end * t.dtype.itemsize <= t.buffer.nbytes

    load = np.zeros(len(moments), int)
    for buffer, when in live.items():
        assert offsets[buffer] % 64 == 0
        assert offsets[buffer] + buffer.nbytes <= plan.peak_bytes
        load[when[0] : when[-1] + 1] += -(-buffer.nbytes // 64) * 64
    assert load.max() <= plan.lower_bound <= plan.peak_bytes

    for a, b in combinations([buffer for buffer in live if buffer.nbytes], 2):
        together = live[a][0] <= live[b][-1] and live[b][0] <= live[a][-1]
        apart = offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]
        assert apart or not together, f"{a.label} and {b.label} overlap"
