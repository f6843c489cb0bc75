"""Every record's samples, forward and backward, against its PyTorch twin."""

import numpy as np
import pytest

from arena import Arena
from graph import Builder
from graph.core.registry import REGISTRY


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("name", sorted(REGISTRY))
def test_samples_match_the_twin(name, engine):
    torch = pytest.importorskip("torch")
    record, rng = REGISTRY[name], np.random.default_rng(0)
    for sample in record.samples(rng):
        b, arrays, tensors = Builder(Arena(poison=True), engine), {}, {}

        def declare(array, b=b, arrays=arrays):
            arrays[key := f"x{len(arrays)}"] = array
            return b.input(key, requires_grad=array.dtype.kind == "f")

        def tensor(array, tensors=tensors):
            made = torch.tensor(array.copy(), requires_grad=array.dtype.kind == "f")
            return tensors.setdefault(f"x{len(tensors)}", made)

        ours, theirs = sample.map(declare), sample.map(tensor)
        g = b.build(record.function(*ours.args, **ours.kwargs))
        got, want = g.forward(**arrays), record.twin(torch, *theirs.args, **theirs.kwargs)
        got, want = (x[0] if isinstance(x, tuple | list) else x for x in (got, want))
        np.testing.assert_allclose(got, want.detach().numpy(), 1e-6, 1e-9, strict=True)
        if want.requires_grad:
            seed = rng.normal(size=got.shape).astype(got.dtype)
            want.backward(torch.tensor(seed))
            for key, grad in g.backward(seed).items():
                expected = tensors[key].grad
                np.testing.assert_allclose(grad, 0 if expected is None else expected, 1e-6, 1e-9)
        g.release_saved()
        assert b.arena.stats().pinned_bytes == 0
