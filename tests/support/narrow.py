"""The rule for bfloat16 operands: a launch gives the bits that it gives in float32 on the same
numbers, with each narrow output rounded once."""

import numpy as np

from graph.engines.dtypes import FLOAT32, bfloat16
from graph.engines.kernels import KERNELS
from graph.verify.bits.operands import narrowable, owner_of


def _view_in(memory, array):
    """The same view as `array`, of other memory that is laid out as its owner is."""
    offset = (array.ctypes.data - owner_of(array).ctypes.data) // 4 if array.size else 0
    strides = [stride // 4 * memory.itemsize for stride in array.strides]
    return np.ndarray(array.shape, memory.dtype, memory, offset * memory.itemsize, strides)


def may_be_narrow(case):
    """The owners of the operands that may be bfloat16. An output with an addend is left out,
    because it is rounded before the addition too."""
    owners, addend = narrowable(case), KERNELS[case.kernel].addend
    if addend is None or case.ins[addend] is None:
        return owners
    return [owner for owner in owners if owner is not owner_of(case.outs[0])]


def assert_rounds_once(run, case, owners):
    """`run` launches a kernel, and the operands that lie in `owners` are made bfloat16."""
    operands = [it for it in (*case.outs, *case.ins) if it is not None and it.dtype == FLOAT32]
    narrow = {id(owner_of(it)): owner_of(it).flatten("K") for it in operands}
    with np.errstate(all="ignore"):
        narrow |= {id(owner): owner.ravel("K").astype(bfloat16()) for owner in owners}
    wide = {key: memory.astype(FLOAT32) for key, memory in narrow.items()}

    def over(memories, arrays):
        return [
            it
            if it is None
            else _view_in(memories[id(owner_of(it))], it)
            if it.dtype == FLOAT32
            else it.copy()
            for it in arrays
        ]

    results = []
    for memories in (narrow, wide):
        outs = over(memories, case.outs)
        run(case.kernel, outs, over(memories, case.ins), case.params)
        results.append(outs)
    dtypes = [getattr(it, "dtype", None) for it in (*results[0], *over(narrow, case.ins))]
    for got, want in zip(*results):
        if got is not None:
            with np.errstate(all="ignore"):
                want = want.astype(got.dtype)
            what = f"{case.kernel} {case.params[:9]} into {got.shape}, on {dtypes}"
            np.testing.assert_array_equal(got.astype(float), want.astype(float), what)


def assert_every_mix_rounds_once(run, case, rng):
    """With all that may be narrow, and with a random part of it."""
    if owners := may_be_narrow(case):
        assert_rounds_once(run, case, owners)
        if some := [owner for owner in owners if rng.random() < 0.5]:
            assert_rounds_once(run, case, some)
