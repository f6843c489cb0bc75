"""What an engine or a function says of itself, held against what can be observed."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from graph.engines import ENGINES
from graph.engines.base import Engine
from graph.engines.cuda import CudaEngine
from graph.engines.wgpu import WgpuEngine
from graph.verify.provenance import compute_capability, on_host
from graph.verify.stress import StressEngine

Facts = dict[str, Any]
OUR_ENGINES: dict[str, type[Engine]] = {**ENGINES, StressEngine.name: StressEngine}
_TEXTS = ("engine", "actual_engine", "device", "isa", "dtype", "fallback_reason")
_KEYS = (*_TEXTS, "compute_capability", "threads", "portable_bits", "emulated", "software")
_NO_CREDIT = {"dtype", "emulated", "software", "fallback_reason"}
"""Claims that never help a run to pass."""


class BadClaim(ValueError):
    """A `provenance` function returned something that cannot take effect."""


def read_claims(given: Any) -> Facts:
    """Converts each claim to its type in a report, renames `actual_engine` to `engine`, and drops
    the claims that are None, False or empty."""
    if not isinstance(given, Mapping):
        raise BadClaim(f"provenance must return a dict, not {given!r}")
    if unknown := [key for key in given if key not in _KEYS]:
        raise BadClaim(f"provenance gave the unknown key {unknown[0]!r}: use {', '.join(_KEYS)}")
    claims = {key: fact for key, fact in given.items() if str(fact) not in ("None", "False", "")}
    for key in claims.keys() & _TEXTS:
        claims[key] = str(getattr(claims[key], "__name__", claims[key])).removeprefix("torch.")
    if (name := claims.pop("actual_engine", None)) and claims.setdefault("engine", name) != name:
        raise BadClaim(f"provenance gave two engines, {claims['engine']!r} and {name!r}")
    if "threads" in claims:
        if not re.fullmatch(r"\d+", str(claims["threads"])):
            raise BadClaim(f"provenance gave threads={claims['threads']!r}, which is no count")
        claims["threads"] = int(claims["threads"])
    if capability := compute_capability(claims):
        claims["compute_capability"] = capability
    return claims


def overruled(claims: Facts, seen: Facts) -> Facts:
    """Merges the claims with what was seen. If they disagree, only what was seen counts, and the
    run is a fallback."""
    seen = {key: fact for key, fact in seen.items() if fact is not None}
    if capability := compute_capability(seen):
        seen["compute_capability"] = capability
    disputed = {key: seen[key] for key in claims if key in seen and claims[key] != seen[key]}
    if "device" in disputed and on_host(claims["device"]) == on_host(seen["device"]):
        del disputed["device"]  # a device has many names
    if on_host(seen.get("device")) and "compute_capability" in claims:
        disputed["compute_capability"] = "the CPU"
    disputed.pop("fallback_reason", None)
    if not disputed:
        return claims | seen
    reasons = [f"it claims the {k} {claims[k]}, but {x} was observed" for k, x in disputed.items()]
    return seen | {"fallback_reason": "; ".join(reasons)}


def engine_facts(engine: Engine) -> Facts:
    """The engine's `provenance`, checked. It may use a built-in engine's name only if it is such an
    engine, and may name a GPU only if its memory is there and the driver gives the same name."""
    claims = read_claims(engine.provenance())
    seen: Facts = {}
    if "device" in claims and engine.memory.device.location == "cpu":
        seen["device"] = "cpu"
    for kind in (CudaEngine, WgpuEngine):
        if isinstance(engine, kind):
            driver = kind.provenance(engine)  # type: ignore[arg-type]
            seen |= {key: driver.get(key) or None for key in ("device", "isa", "software")}
    if not isinstance(engine, OUR_ENGINES.get(claims.get("engine", ""), Engine)):
        bases = [name for name, kind in OUR_ENGINES.items() if isinstance(engine, kind)]
        seen["engine"] = bases[-1] if bases else "another engine"
    return overruled(claims, seen)


def function_facts(claims: Facts, seen: Facts, ran_a_graph: bool, strict: bool) -> Facts:
    """Without a graph, only the library of the output is seen. It may hold the result of anyone's
    kernel, so its author may name that; but a run of one of our engines would have been seen.
    With `strict` a claim adds nothing, and can only fail the run."""
    if strict:
        facts = overruled(claims, seen)
        observed = overruled({}, seen).keys() | _NO_CREDIT
        return {key: fact for key, fact in facts.items() if key in observed}
    ours = claims.get("engine") in OUR_ENGINES
    if not ran_a_graph and not ours and claims.get("engine", seen["engine"]) != seen["engine"]:
        seen = {key: fact for key, fact in seen.items() if key not in ("engine", "isa", "threads")}
    facts = overruled(claims, seen)
    unobserved = claims.keys() - {key for key, fact in seen.items() if fact is not None}
    return facts | {"claimed": sorted(unobserved - _NO_CREDIT)}
