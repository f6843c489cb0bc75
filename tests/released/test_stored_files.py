"""What release 0.1 stored opens whole, and training goes on as it did there."""

import copy
import json
import pickle
import pkgutil

import numpy as np
import pytest
from released import stored

from graph import Builder, GraphError

EXPECTED = json.loads((stored.DATA / "expected.json").read_bytes())
RESULTS = pickle.loads((stored.DATA / "results.pickle").read_bytes())

every_optimizer = pytest.mark.parametrize("kind", stored.OPTIMIZERS)
both_ways = pytest.mark.parametrize("compiled", [False, True])


def assert_same_run(found, path):
    """Last bits may differ between releases."""
    np.testing.assert_allclose(found, EXPECTED["runs"][path.name], 1e-5, 1e-6)


@both_ways
@every_optimizer
def test_a_run_resumes_from_its_weights_file(kind, compiled):
    path = stored.DATA / f"{kind}.safetensors"
    assert_same_run(stored.resume_from_file(path, kind, compiled), path)


@both_ways
@every_optimizer
def test_a_run_resumes_from_a_pickle_of_its_model_and_optimizer(kind, compiled):
    path = stored.DATA / f"{kind}.pickle"
    assert_same_run(stored.resume_from_pickle(path, compiled), path)


@every_optimizer
def test_an_unpickled_optimizer_is_like_a_new_one(kind):
    path = stored.DATA / f"{kind}.pickle"
    model, opt = copy.deepcopy(pickle.loads(path.read_bytes()))
    new = stored.new_run(kind)[2]
    new.param_groups[0]["lr"] = 0.05
    assert opt.fingerprint() == new.fingerprint()
    assert getattr(opt, "note", None) == getattr(new, "note", None)
    assert opt.state.keys() == set(opt.params) and new.state
    assert vars(opt).keys() == vars(new).keys()
    assert_same_run(stored.train(model.graph(), opt, compiled=True), path)


def known_then(found, expected):
    """Leaves out the fields that were added since."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {key: known_then(found[key], it) for key, it in expected.items() if key in found}
    if isinstance(expected, list) and isinstance(found, list):
        return [known_then(*pair) for pair in zip(found, expected, strict=True)]
    return found


@pytest.mark.parametrize("name", RESULTS)
def test_a_pickled_result_opens(name):
    item, expected = pickle.loads(RESULTS[name]), EXPECTED["results"][name]
    found = stored.described(item)
    assert known_then(found, expected) == expected
    assert str(item) and repr(item)
    assert stored.described(copy.deepcopy(item)) == found
    if hasattr(item, "to_dict"):
        assert json.dumps(item.to_dict())


@pytest.mark.parametrize("name", EXPECTED["values"])
def test_a_pickled_value_is_computed_and_differentiated_as_a_new_one(name):
    old = pickle.loads((stored.DATA / "values.pickle").read_bytes())[name]
    found = []
    for value in (old, copy.deepcopy(old), stored.expressions()[name]):
        g = Builder().build(value)
        y = g.forward()
        np.testing.assert_allclose(y, EXPECTED["values"][name], 1e-5, 1e-6)
        if name != "positions":
            (w,) = g.parameters()
            g.backward(np.arange(y.size, dtype=y.dtype).reshape(y.shape))
            found.append(w.grad.tolist())
    assert found[:-1] == found[1:]


def test_a_value_that_cannot_be_restored_says_so():
    with pytest.raises(GraphError, match="holds the result of the op SlidingPool"):
        pickle.loads((stored.DATA / "pooled.pickle").read_bytes())


def test_a_pickled_function_or_class_is_todays():
    """A model may hold one, as in `self.activation = ops.gelu`."""
    pickles = pickle.loads((stored.DATA / "names.pickle").read_bytes())
    todays = {name: pkgutil.resolve_name(name) for name in pickles}
    assert {name: pickle.loads(data) for name, data in pickles.items()} == todays
    assert {name: pkgutil.resolve_name(name) for name in pickles} == todays
