"""MXFP4 as Transformers stores it: the codes in NAME_blocks, and their exponents in NAME_scales."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from doppler_engine.artifacts.tensor import Tensor
from doppler_engine.errors import InputError

_CODE_BYTES = 16


@dataclass(frozen=True, eq=False)
class _BlocksAndScales(Tensor):
    codes: Tensor
    exponents: Tensor

    def stored(self, start: int, stop: int) -> NDArray[Any]:
        # There a byte holds two neighbours. In a GGML block it holds values i and i + 16.
        early, late = np.split(self.codes.stored(start, stop), 2, axis=-1)
        blocks = np.empty((*early.shape[:-1], 1 + _CODE_BYTES), np.uint8)
        blocks[..., 0] = self.exponents.stored(start, stop)
        blocks[..., 1::2] = (early & 15) | (late << 4)
        blocks[..., 2::2] = (early >> 4) | (late & 240)
        return blocks.reshape(*blocks.shape[:-2], -1)


def join_mxfp4(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each such pair becomes one tensor, under the name NAME_blocks."""
    joined = dict(tensors)
    for name, codes in tensors.items():
        if not name.endswith("_blocks") or codes.format != "u8":
            continue
        exponents = joined.pop(scales := name.removesuffix("_blocks") + "_scales", None)
        if not exponents or exponents.format != "u8" or codes.shape != (*exponents.shape, _CODE_BYTES):
            raise InputError(
                f"{name} is not MXFP4: that needs {scales}, with a byte for every {_CODE_BYTES} of its own"
            )
        shape = (*exponents.shape[:-1], exponents.shape[-1] * 2 * _CODE_BYTES)
        joined[name] = _BlocksAndScales(name, shape, "mxfp4", codes, exponents)
    return joined
