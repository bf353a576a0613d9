"""Counter-based Gumbel noise. kernels/fragments/noise.wgsl is the same generator."""

import numpy as np

from doppler_engine.arrays import Floats, Words

MAX_NOISE = 16.7  # above -log(-log(1 - 2**-24)), with room for rounding
# As arrays, with the shift that completes each: NumPy would otherwise spend longer converting them than shifting.
_ROTATIONS = [
    [(np.array(left, np.uint32), np.array(32 - left, np.uint32)) for left in block]
    for block in ((13, 15, 26, 6), (17, 29, 16, 24))
]
_KEY_PARITY = 0x1BD11BDA


def threefry(key: tuple[int, int], first: Words, second: Words) -> Words:
    """The first word of Threefry-2x32 with 20 rounds (Salmon et al., 2011)."""
    schedule = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    x, y = first + np.uint32(key[0]), second + np.uint32(key[1])
    for block in range(1, 6):
        for left, right in _ROTATIONS[(block - 1) % 2]:
            x = x + y
            y = (y << left | y >> right) ^ x
        x += np.uint32(schedule[block % 3])
        y += np.uint32((schedule[(block + 1) % 3] + block) & 0xFFFFFFFF)
    return x


def gumbel(key: tuple[int, int], position: int, token_ids: Words) -> Floats:
    bits = threefry(key, np.full_like(token_ids, position), token_ids)
    # 23 bits and a half are exact in float32 and never reach 0 or 1.
    uniform = ((bits >> np.uint32(9)).astype(np.float32) + np.float32(0.5)) * np.float32(2.0**-23)
    return np.asarray(-np.log(-np.log(uniform)), np.float32)
