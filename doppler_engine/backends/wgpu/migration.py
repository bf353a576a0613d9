"""Copying pages between the device and the host, a buffer at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.arrays import Ints
from doppler_engine.backends.wgpu.device import Device


def _runs(pages: Ints) -> Iterator[tuple[int, int, int]]:
    """For each run of neighbouring pages: its first page, and its start and stop in the list."""
    starts = [0, *(np.flatnonzero(np.diff(pages) != 1) + 1).tolist()]
    return ((int(pages[start]), start, stop) for start, stop in zip(starts, [*starts[1:], len(pages)], strict=True))


def read_pages(device: Device, buffer: Any, page_bytes: int, pages: Ints) -> NDArray[np.uint8]:
    staging = device.create_readable(len(pages) * page_bytes)
    try:
        encoder = device.handle.create_command_encoder()
        for page, start, stop in _runs(pages):
            encoder.copy_buffer_to_buffer(
                buffer, page * page_bytes, staging, start * page_bytes, (stop - start) * page_bytes
            )
        device.handle.queue.submit([encoder.finish()])
        staging.map_sync("READ")
        return np.frombuffer(staging.read_mapped(), np.uint8, len(pages) * page_bytes).reshape(len(pages), -1)
    finally:
        device.destroy([staging])


def write_pages(device: Device, buffer: Any, page_bytes: int, pages: Ints, saved: NDArray[Any]) -> None:
    for page, start, stop in _runs(pages):
        device.handle.queue.write_buffer(buffer, page * page_bytes, saved[start:stop])
