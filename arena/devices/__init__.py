"""Finds a device by its name, by its arena, or by one of its arrays."""

import re
from typing import Any

from arena import adapters
from arena.devices.base import Device, Slab
from arena.devices.cuda import CudaDevice
from arena.devices.host import HOST, HostDevice
from arena.devices.wgpu import WgpuDevice

__all__ = [
    "HOST",
    "KINDS",
    "Device",
    "Slab",
    "address_of",
    "device_of",
    "kind_of",
    "open_device",
    "owner_of",
    "to_host",
]

KINDS: list[type[Device]] = [HostDevice, CudaDevice, WgpuDevice]


def open_device(device: str | Device) -> Device:
    """The device that "cpu", "name" or "name:N" stands for. A Device stands for itself."""
    if isinstance(device, Device):
        return device
    if device == HOST.name:
        return HOST
    numbered = {kind.name: kind for kind in KINDS if kind is not HostDevice}
    match = re.fullmatch(r"(\w+)(?::(\d+))?", device) if isinstance(device, str) else None
    if match and match[1] in numbered:
        return numbered[match[1]].open(int(match[2]) if match[2] else None)
    forms = "".join(f", '{name}' or '{name}:N'" for name in numbered)
    raise ValueError(f"Arena: the device is 'cpu'{forms}, not {device!r}")


def device_of(arena: Any) -> Device:
    """For those who queue work of their own in order with an arena's."""
    return arena._device


def kind_of(x: object) -> type[Device] | None:
    """The kind of device whose library `x` is an array of."""
    for kind in KINDS:
        if kind.is_array(x):
            return kind
    return None


def address_of(array: Any) -> int:
    """Where an array of any device starts."""
    kind = kind_of(array)
    if kind is None:
        raise TypeError(f"a {type(array).__name__} is not an array of any device")
    return kind.address_of(array)


def to_host(x: Any) -> Any:
    """A NumPy copy of an array in memory that the host cannot read. Anything else is returned."""
    kind = kind_of(x)
    return x if kind is None else kind.to_host(x)


def owner_of(x: object) -> object:
    """What keeps the memory of `x` alive: an object, the address of an allocation, or None."""
    kind = kind_of(x)
    return adapters.owner_of(x) if kind is None else kind.owner_of(x)
