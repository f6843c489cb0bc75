"""What really ran, and the profiles that it must meet. A missing fact is a failure."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_SUFFIXES = {"float64": "f64", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}


@dataclass(frozen=True)
class Provenance:
    """All but `candidate`, `requested_engine` and `seed` are observed: None if they were not."""

    candidate: str
    requested_engine: str
    seed: int
    actual_engine: str | None = None
    device: str | None = None
    isa: str | None = None
    compute_capability: str | None = None
    threads: int | None = None
    dtype: str | None = None
    emulated: bool = False
    launches: int = 0
    fallback_reason: str | None = None
    """Why the run as a whole was not what was asked for."""
    fallbacks: tuple[str, ...] = ()
    """Each part of it that ran in another way, such as an op by its definition."""
    interpreted: bool = False
    software: bool = False
    """The device is a real driver that computes on the CPU, so its times say nothing of a GPU."""


@dataclass(frozen=True)
class Profile:
    """A contract: the engine family and dtype that must be seen to run."""

    name: str
    family: str
    dtype: str
    requires: tuple[str, ...] = ()
    """Fields of the provenance that must be known, beside the engine, device and dtype."""
    allows_emulation: bool = False
    strict: bool = False
    """No part of the run may fall back, and a fact counts only if it was observed."""

    def problems(self, seen: Provenance | None) -> list[str]:
        if seen is None:
            return ["there is no provenance"]
        required = ("actual_engine", "device", "dtype", *self.requires)
        missing = [field for field in required if getattr(seen, field) in (None, "")]
        missing += ["launches"] * ("launches" in required and not seen.launches)
        found = [f"provenance lacks {', '.join(missing)}"] if missing else []
        if seen.fallback_reason:
            found.append(f"{seen.requested_engine} did not run as asked: {seen.fallback_reason}")
        if seen.actual_engine not in (None, seen.requested_engine):
            found.append(f"{seen.requested_engine} was asked for, but {seen.actual_engine} ran")
        if seen.actual_engine not in (None, self.family):
            found.append(f"profile {self.name} is for {self.family}, but {seen.actual_engine} ran")
        if seen.dtype and (self.strict or "float" in seen.dtype) and seen.dtype != self.dtype:
            found.append(f"profile {self.name} is for {self.dtype}, but {seen.dtype} ran")
        if "compute_capability" in self.requires and on_host(seen.device):
            found.append(f"profile {self.name} is for a GPU, but the device was {seen.device}")
        for way in ("emulated", "interpreted"):
            if getattr(seen, way) and not self.allows_emulation:
                found.append(f"profile {self.name} is for real hardware, but the run was {way}")
        if self.strict:
            found += [f"profile {self.name} allows no fallback, but {it}" for it in seen.fallbacks]
        return found


PROFILES: dict[str, Profile] = {}


_MAY_BE_DECLARED: set[str] = set()
"""Built-in names that release 0.1 left free. A program that declares one gets its own."""


def on_host(device: Any) -> bool:
    return "cpu" in str(device).lower()


def declare_profile(
    name: str, family: str, dtype: str, requires: tuple[str, ...] = (), strict: bool = False
) -> Profile:
    """Names a contract, such as `declare_profile("triton_bf16", "triton", "bfloat16")`.

    The built-in ones are `native`, `numpy`, `stress` and `cuda`, each with `_bf16`, `_f32` or
    `_f64`, and `wgpu_bf16`, `wgpu_f32` and `triton_cuda_bf16`. Only those for bfloat16 or wgpu may
    be declared again, and the new profile then takes the name.

    `cuda_bf16` and `triton_cuda_bf16` are strict. Both fail for the CPU, an emulator, a float
    output that is not bfloat16, or arithmetic that a function of a batch left to PyTorch. The first
    also fails for an op that ran by its definition, or a custom node that computed on the host.
    The second is for a function that launches Triton kernels and returns PyTorch's tensors, still
    on the GPU. It also fails for no launch, Triton's interpreter, a backend other than CUDA, or an
    output that came from no kernel. Neither has been run on a real GPU.
    """
    if dtype not in _SUFFIXES:
        raise ValueError(f"profile {name!r}: dtype {dtype!r} is not one of {', '.join(_SUFFIXES)}")
    if unknown := set(requires) - set(Provenance.__dataclass_fields__):
        raise ValueError(f"profile {name!r}: provenance has no field {min(unknown)!r}")
    profile = Profile(name, family, dtype, tuple(requires), strict=bool(strict))
    if name in _MAY_BE_DECLARED:
        _MAY_BE_DECLARED.remove(name)
        del PROFILES[name]
    if PROFILES.setdefault(name, profile) != profile:
        raise ValueError(f"a different profile is already named {name!r}")
    return profile


def find_profile(profile: str | Profile) -> Profile:
    if isinstance(profile, Profile):
        return profile
    if profile not in PROFILES:
        raise ValueError(f"there is no profile {profile!r}: choose from {', '.join(PROFILES)}")
    return PROFILES[profile]


def default_profile(family: str, dtype: str) -> Profile:
    """The contract of a run that names none: what was asked for must be what runs."""
    name = f"{family}_{_SUFFIXES.get(dtype, dtype)}"
    return PROFILES.get(name) or Profile(name, family, dtype)


_REQUIRED = {
    "native": ("isa", "threads"),
    "numpy": (),
    "stress": (),
    "cuda": ("compute_capability",),
}
for _family, _fields in _REQUIRED.items():
    for _dtype in ("bfloat16", "float32", "float64"):
        _strict = (_family, _dtype) == ("cuda", "bfloat16")
        declare_profile(f"{_family}_{_SUFFIXES[_dtype]}", _family, _dtype, _fields, _strict)
for _dtype in ("bfloat16", "float32"):
    declare_profile(f"wgpu_{_SUFFIXES[_dtype]}", "wgpu", _dtype, ("isa",))
declare_profile("triton_cuda_bf16", "triton", "bfloat16", ("compute_capability", "launches"), True)
_MAY_BE_DECLARED.update(
    name for name, it in PROFILES.items() if it.dtype == "bfloat16" or it.family == "wgpu"
)


def compute_capability(facts: Mapping[str, Any]) -> str | None:
    """As "9.0", from that fact or from an instruction set such as "sm_90"."""
    capability = facts.get("compute_capability")
    if arch := re.fullmatch(r"sm_(\d+)(\d)\D*", str(facts.get("isa"))):
        capability = capability or arch.groups()
    if isinstance(capability, tuple | list):
        return ".".join(map(str, capability))
    return None if capability is None else str(capability)


class Observer:
    """Gathers evidence while a candidate runs."""

    def __init__(self) -> None:
        self.launches = 0
        self.dtypes: Counter[str] = Counter()
        """Those of the arrays that went into a graph, or came out of a function."""
        self.operand_dtypes: Counter[str] = Counter()
        """Those that kernels read. They are used if no upload was seen, as in a replay."""
        self.fallback_reason: str | None = None
        self.fallbacks: set[str] = set()
        self.facts: dict[str, Any] | None = None

    def saw(self, facts: Mapping[str, Any]) -> None:
        """Takes the facts of a pass. Every pass must give the same."""
        if self.facts is None:
            self.facts = dict(facts)
        if reason := facts.get("fallback_reason"):
            self.fallback_reason = str(reason)
        elif facts != self.facts and not self.fallback_reason:
            self.fallback_reason = f"it changed from {self.facts} to {dict(facts)}"

    @property
    def dtype(self) -> str | None:
        """The commonest float dtype, since a graph may also hold casts and integer indices."""
        names = [name for name, _ in (self.dtypes or self.operand_dtypes).most_common()]
        return next(iter([name for name in names if "float" in name] or names), None)

    def provenance(self, candidate: str, requested: str, seed: int) -> Provenance:
        facts = self.facts or {}
        reason = self.fallback_reason
        if self.dtype and facts.get("dtype", self.dtype) != self.dtype:
            reason = f"it claims the dtype {facts['dtype']}, but {self.dtype} was observed"
        return Provenance(
            candidate,
            requested,
            seed,
            actual_engine=facts.get("engine"),
            device=facts.get("device"),
            isa=facts.get("isa"),
            compute_capability=compute_capability(facts),
            threads=facts.get("threads"),
            dtype=self.dtype,
            emulated=bool(facts.get("emulated")) or "emulated" in str([*facts.values()]),
            launches=self.launches,
            fallback_reason=reason,
            fallbacks=tuple(sorted(self.fallbacks)),
            interpreted=bool(facts.get("interpreted")),
            software=bool(facts.get("software")),
        )
