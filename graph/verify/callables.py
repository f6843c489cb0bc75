"""Calls anyone's function on batches, and notes what ran it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from arena import devices
from graph.engines import observing
from graph.engines.dtypes import kind_of
from graph.executor import Graph
from graph.verify.claims import BadClaim, engine_facts, function_facts, read_claims
from graph.verify.layouts import Batch, BrokenKeys, Config, Keyed, Workload
from graph.verify.provenance import Observer, Profile
from graph.verify.report import GRADIENT_OF
from graph.verify.run_sample import Arrays, as_tuple, gradients
from graph.verify.torch_subject import as_numpy, loaded_torch

BatchFunction = Callable[[Batch], Any]
"""Returns an array (rows, time, ...) of any library, a `Keyed`, or a dict or tuple of them."""
_LIBRARIES = {"torch": "torch", "jax": "jax", "jaxlib": "jax"}
"""By the package that defines an array's class."""


def graph_function(g: Graph, input_gradients: bool = False) -> BatchFunction:
    """Feeds a graph's inputs by name from the samples, and "positions" and "mask" from the batch.

    With `input_gradients` it returns those as well, for the samples' "upstream" gradient.
    """

    def function(batch: Batch) -> Arrays:
        known: Arrays = {**batch.inputs}
        for name in g.feeds.names:
            if name not in known and name in ("positions", "mask"):
                known[name] = getattr(batch, name)
        outputs = as_tuple(g.forward(**{k: x for k, x in known.items() if k in g.feeds.names}))
        found = _named(outputs)
        if not input_gradients:
            g.release_saved()
            return found
        seed = np.array(batch["upstream"])
        seed[~batch.valid] = 0
        grads = {k: x for k, x in gradients(g, outputs[0], seed).items() if k in batch.inputs}
        if not grads:
            raise ValueError("no input of this graph has requires_grad=True")
        return found | {GRADIENT_OF + name: grad for name, grad in grads.items()}

    return function


def _named(returned: Any) -> dict[str, Any]:
    if isinstance(returned, Mapping):
        return dict(returned)
    parts = (returned,) if isinstance(returned, Keyed) else as_tuple(returned)
    return {"output" if len(parts) == 1 else f"output {i}": part for i, part in enumerate(parts)}


def _arrays(outputs: dict[str, Any]) -> dict[str, Any]:
    return {name: x.values if isinstance(x, Keyed) else x for name, x in outputs.items()}


def _dtype(array: Any) -> str:
    return str(getattr(array, "dtype", "unknown")).removeprefix("torch.")


def _library(array: Any) -> str:
    for kind in type(array).__mro__:
        if library := _LIBRARIES.get(kind.__module__.partition(".")[0]):
            return library
    device = devices.kind_of(array)
    return device.libraries[0] if device else "numpy"


def _on_host(array: Any) -> np.ndarray:
    """A NumPy copy, since the function may reuse its buffer."""
    if type(array) is not np.ndarray:
        array = as_numpy(array) if _library(array) == "torch" else devices.to_host(array)
    array = np.array(array)
    if kind_of(array.dtype) not in "fiub":
        raise TypeError(f"the function must return arrays of real numbers, not {array.dtype}")
    return array


def _facts(array: Any) -> dict[str, Any]:
    """What an output tells of where it was made."""
    library = _library(array)
    device: Any = getattr(array, "device", "cpu")
    facts: dict[str, Any] = {"engine": library, "device": str(device)}
    if library == "torch":
        torch = sys.modules["torch"]
        if device.type == "cuda":
            facts["compute_capability"] = torch.cuda.get_device_capability(device)
        elif device.type == "cpu":
            facts["isa"] = torch.backends.cpu.get_cpu_capability().lower()
            facts["threads"] = torch.get_num_threads()
    elif (kind := devices.kind_of(array)) and (isa := kind.isa_of(array)):
        facts["isa"] = isa
    return facts


class Observed:
    """A function whose calls leave evidence: the engines of any graphs that a call ran, else the
    library of its outputs, and under a strict profile for Triton its launches. `provenance` is
    asked after each call, for what only the function's author can see."""

    def __init__(
        self,
        function: BatchFunction,
        provenance: Callable[[], Mapping[str, Any]] | None,
        profile: Profile | None,
    ) -> None:
        """With a `profile`, it is a fallback if the parts of one call run in different places."""
        self._function, self._provenance, self._profile = function, provenance, profile
        self.observer = Observer()
        self.dtypes: dict[str, str] = {}
        """The dtype of each output, by its name."""
        self.bad_claim: BadClaim | None = None

    def _watched(self, batch: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        """One call's outputs, and the facts of its Triton launches."""
        family = self._profile.family if self._profile and self._profile.strict else None
        if family in (None, "torch") or not (family == "triton" or loaded_torch()):
            return _named(self._function(batch)), {}
        from graph.verify.torch_watch import TorchWatch

        watch = TorchWatch()
        with watch.with_triton() if family == "triton" else watch:
            outputs = _named(self._function(batch))
        if family == "triton":
            arrays = _arrays(outputs)
            watch.trace_to_kernels({k: x for k, x in arrays.items() if "float" in _dtype(x)})
        self.observer.launches += watch.launches
        self.observer.fallbacks |= watch.fallbacks
        return outputs, watch.facts

    def __call__(self, batch: Batch) -> dict[str, Any]:
        profile = self._profile
        with observing() as engines:
            outputs, launched = self._watched(batch)
        arrays = _arrays(outputs)
        dtypes = {name: _dtype(x) for name, x in arrays.items()}
        self.dtypes |= dtypes
        self.observer.dtypes.update(dtypes.values())
        try:
            claims = read_claims(self._provenance()) if self._provenance else {}
        except BadClaim as error:
            self.bad_claim = error
            raise
        floats = [name for name, dtype in dtypes.items() if "float" in dtype]
        places = [*map(engine_facts, reversed(engines))]
        places = places or [_facts(arrays[name]) | launched for name in floats or arrays]
        fallbacks = self.observer.fallbacks
        fallbacks.update(*[engine.fallbacks for engine in engines])
        if profile and profile.strict:
            fallbacks |= {f"{k} is {dtypes[k]}" for k in floats if dtypes[k] != profile.dtype}
        for seen in places if profile else places[:1]:
            facts = function_facts(claims, seen, bool(engines), bool(profile and profile.strict))
            # Among the facts, so that one call in another precision counts as a fallback.
            self.observer.saw(facts | {"floats": sorted({dtypes[name] for name in floats})})
        return outputs


def evaluate(function: BatchFunction, workload: Workload, config: Config, seed: int) -> Arrays:
    """Each output for every token, in logical order."""
    pieces: dict[str, list[Keyed]] = {}
    for batch in workload.batches(config, seed):
        keys = batch.samples.copy(), batch.positions.copy()
        for name, output in _named(function(batch)).items():
            pieces.setdefault(name, []).append(_keyed(name, output, *keys))
    restored = {}
    for name, parts in pieces.items():
        try:
            restored[name] = workload.restore(parts)
        except BrokenKeys as problem:
            raise BrokenKeys(f"{name}: {problem}") from None
    return restored


def _keyed(name: str, output: Any, samples: np.ndarray, positions: np.ndarray) -> Keyed:
    if isinstance(output, Keyed):
        samples, positions, values = map(_on_host, output)
    else:
        values = _on_host(output)
    if not samples.shape == positions.shape == values.shape[: samples.ndim]:
        problem = "extra" if np.prod(values.shape[: samples.ndim]) > samples.size else "missing"
        raise BrokenKeys(f"{name}: {problem} keys: shape {values.shape} for tokens {samples.shape}")
    values = values.reshape(samples.size, *values.shape[samples.ndim :])
    return Keyed(samples.ravel().astype(np.int64), positions.ravel().astype(np.int64), values)
