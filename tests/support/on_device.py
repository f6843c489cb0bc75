"""Launches kernels on a CUDA engine, with copies of NumPy operands in the same layouts."""

import numpy as np
import pytest
from support import launch
from support.gpu import MANY

from arena import Arena
from graph.engines import _kernels
from graph.engines.cuda import CudaEngine
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.cuda.lowering import Lowering
from graph.engines.errors import BadIndexError
from graph.engines.native import HAS_FMA
from graph.verify.bits.operands import Mirror


class ExactEngine(CudaEngine):
    """Each buffer is an allocation of its own, so that a sanitizer sees a step outside it."""

    def __init__(self):
        super().__init__(Arena("1MiB", device="cuda"))
        self.memory.empty = self._empty

    def _empty(self, shape, dtype, label=None):
        tensor = self.memory.persistent(shape, dtype)
        self.memory.write(tensor, np.nan if dtype.kind == "f" else -1)
        return tensor


def launch_on_gpu(kernel, outs, ins, params=()):
    """Like `launch.native`: it leaves the results in `outs`."""
    mirror = Mirror(ExactEngine())
    mirror.launch(kernel, outs, ins, params)
    for out in outs:
        if out is not None:
            out[...] = mirror.read(out)


def grids_of(case, multiprocessors=MANY):
    """From the layouts alone: no operand's memory is touched."""
    to = Lowering(multiprocessors)
    operands = ([*map(launch.tensor_of, arrays)] for arrays in (case.outs, case.ins))
    LOWERINGS[case.kernel](to, *operands, case.params)
    return to.grids


def assert_bits_of_the_cpu(cases):
    """Of its best instruction set, which needs FMA for that. Only a NaN's bits may differ."""
    mirror = Mirror(ExactEngine())
    for case in cases:
        mirror.launch(case.kernel, case.outs, case.ins, case.params)
        launch.native(case.kernel, case.outs, case.ins, case.params, isa=_kernels.ISAS[0])
        for out in case.outs:
            if out is not None and HAS_FMA[_kernels.ISAS[0]]:
                got, want = (np.where(x != x, np.nan, x).tobytes() for x in mirror.whole(out))
                assert got == want, f"{case.kernel} {case.params[:9]} into {out.shape}"


def assert_near_the_reference(engine, cases, dtype):
    mirror, eps = Mirror(engine), np.finfo(dtype).eps
    for case in cases:
        mirror.launch(case.kernel, case.outs, case.ins, case.params)
        launch.numpy(case.kernel, case.outs, case.ins, case.params)
        for out in case.outs[:1] if case.kernel == "attention" else case.outs:  # NumPy has no stats
            if out is None:
                continue
            got, want = mirror.whole(out)  # so the gaps of a strided output are checked too
            what = f"{case.kernel} {case.params[:9]} into {out.shape}"
            if want.dtype.kind != "f":
                np.testing.assert_array_equal(got, want, what)
            else:
                # A channel's partial sums reach sqrt(terms), however small their total comes out.
                terms = case.ins[0].size / out.size if case.kernel == "batch_norm_grad" else 1
                scale = np.abs(want).max(where=np.isfinite(want), initial=terms**0.5)
                np.testing.assert_allclose(got, want, 0, 32 * eps * scale, err_msg=what)


def assert_stops_at_a_bad_index(engine, n):
    """The first of n is reported, and nothing is written."""
    mirror, ids = Mirror(engine), np.zeros(n, "int64")
    ids[n // 2], ids[n // 2 + 1 :] = 2**40, -5
    table, g = np.ones((4, 1), "float32"), np.full((n, 1), 2, "float32")
    for kernel, outs, ins, params in [
        ("embedding", [g], [ids, table], ()),
        ("embedding_grad", [table], [ids, g], ()),
        ("gather", [g[None]], [ids[None, :, None], table[None]], ()),
        ("gather_grad", [table[None]], [ids[None, :, None], g[None]], ()),
        ("scatter", [table[None]], [ids[None, :, None], g[None]], (1,)),
    ]:
        with pytest.raises(BadIndexError) as caught:
            mirror.launch(kernel, outs, ins, params)
        assert (caught.value.value, caught.value.limit) == (2**40, 4)
        np.testing.assert_array_equal(*mirror.whole(outs[0]))
