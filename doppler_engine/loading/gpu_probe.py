"""The UUIDs of the GPUs that CUDA and Vulkan see. WebGPU does not give them.

The drivers are asked in a child process, which runs this file alone: once CUDA has started in a process, its forks
cannot use it.
"""

import ctypes
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import NamedTuple

_CUDA, _VULKAN = ("nvcuda.dll", "vulkan-1.dll") if sys.platform == "win32" else ("libcuda.so.1", "libvulkan.so.1")
_TIMEOUT_SECONDS = 120  # an idle node takes seconds to wake each card
_CUDA_ERROR_NO_DEVICE = 100
_VULKAN_1_1 = 1 << 22 | 1 << 12
_APPLICATION_INFO, _INSTANCE_CREATE_INFO, _PROPERTIES_2, _ID_PROPERTIES = 0, 1, 1000059001, 1000071004
_HEADER = (("type", ctypes.c_int), ("next", ctypes.c_void_p))


class Card(NamedTuple):
    name: str
    uuid: str


class Cards(NamedTuple):
    cuda: list[Card]  # only those that CUDA_VISIBLE_DEVICES leaves
    vulkan: list[Card]  # in the order of the WebGPU adapters


@cache
def probe_cards() -> Cards | None:
    """None without a working NVIDIA driver."""
    try:
        ctypes.CDLL(_CUDA)
        command = [sys.executable, "-I", "-S", __file__]
        child = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError):
        return None
    return Cards(*([Card(*card) for card in cards] for cards in json.loads(child.stdout.splitlines()[-1])))


def _check(status: int) -> None:
    if status:
        raise OSError(f"the driver returned {status}")


def cuda_cards() -> Iterator[Card]:
    cuda, count, device = ctypes.CDLL(_CUDA), ctypes.c_int(), ctypes.c_int()
    if (status := cuda.cuInit(0)) == _CUDA_ERROR_NO_DEVICE:
        return
    _check(status)
    _check(cuda.cuDeviceGetCount(ctypes.byref(count)))
    for ordinal in range(count.value):
        name, uuid = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        _check(cuda.cuDeviceGet(ctypes.byref(device), ordinal))
        _check(cuda.cuDeviceGetName(name, len(name), device))
        _check(cuda.cuDeviceGetUuid_v2(uuid, device))  # of a MIG slice, the older call gives the whole card's
        yield Card(name.value.decode(), uuid.raw.hex())


class _ApplicationInfo(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("name", ctypes.c_char_p),
        ("version", ctypes.c_uint32),
        ("engine", ctypes.c_char_p),
        ("engine_version", ctypes.c_uint32),
        ("api_version", ctypes.c_uint32),
    )


class _InstanceCreateInfo(ctypes.Structure):
    _fields_ = (*_HEADER, ("flags", ctypes.c_uint32), ("application", ctypes.c_void_p), ("rest", ctypes.c_void_p * 4))


class _IdProperties(ctypes.Structure):
    _fields_ = (*_HEADER, ("uuid", ctypes.c_uint8 * 16), ("rest", ctypes.c_uint8 * 32))


class _Properties2(ctypes.Structure):
    _fields_ = (*_HEADER, ("ids", ctypes.c_uint32 * 5), ("name", ctypes.c_char * 256), ("rest", ctypes.c_uint8 * 1024))


def vulkan_cards() -> Iterator[Card]:
    vulkan, instance, count = ctypes.CDLL(_VULKAN), ctypes.c_void_p(), ctypes.c_uint32()
    application = _ApplicationInfo(_APPLICATION_INFO, api_version=_VULKAN_1_1)
    wanted = _InstanceCreateInfo(_INSTANCE_CREATE_INFO, application=ctypes.addressof(application))
    _check(vulkan.vkCreateInstance(ctypes.byref(wanted), None, ctypes.byref(instance)))
    try:
        _check(vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None))
        devices = (ctypes.c_void_p * count.value)()
        _check(vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), devices))
        for device in devices:
            identity = _IdProperties(_ID_PROPERTIES)
            properties = _Properties2(_PROPERTIES_2, ctypes.addressof(identity))
            vulkan.vkGetPhysicalDeviceProperties2(ctypes.c_void_p(device), ctypes.byref(properties))
            yield Card(properties.name.decode(), bytes(identity.uuid).hex())
    finally:
        vulkan.vkDestroyInstance(instance, None)


if __name__ == "__main__":
    found = Cards(list(cuda_cards()), [])
    with suppress(OSError):  # there is no Vulkan loader, or it has no driver
        found.vulkan.extend(vulkan_cards())
    print(json.dumps(found))
