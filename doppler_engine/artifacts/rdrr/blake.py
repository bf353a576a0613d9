"""The hash that RDRR calls blake3. It departs from BLAKE3 in two places, so no library computes it.

An array's columns are independent chunks or tree nodes, and all of them are compressed at once.
"""

import hashlib
from io import BufferedReader, BytesIO
from typing import BinaryIO

import numpy as np

from doppler_engine.arrays import Words, ceil_div
from doppler_engine.artifacts.manifest import Algorithm

_IV = np.array(
    [0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19], np.uint32
)[:, None]
_PERMUTATION = np.array([2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8])
_ROUNDS = 7
_CHUNK_START, _CHUNK_END, _PARENT, _ROOT = 1, 2, 4, 8
_BLOCK = 64
_CHUNK = 1024
_CHUNKS_AT_ONCE = 8192


def hex_digest(file: BufferedReader | BytesIO, algorithm: Algorithm) -> str:
    return variant_blake3(file) if algorithm == "blake3" else hashlib.file_digest(file, algorithm).hexdigest()


def variant_blake3(file: BinaryIO) -> str:
    nodes: list[Words] = []
    chunks = 0
    data = file.read(_CHUNKS_AT_ONCE * _CHUNK)
    if len(data) <= _CHUNK:
        return _hex(_chunk_values(data, 1, 0, _ROOT))
    while data:
        whole = len(data) // _CHUNK
        for part, count in ((data[: whole * _CHUNK], whole), (data[whole * _CHUNK :], 1)):
            if part:
                nodes.append(_chunk_values(part, count, chunks, 0))
                chunks += count
        data = file.read(_CHUNKS_AT_ONCE * _CHUNK)
    level = np.concatenate(nodes, axis=1)
    while (count := level.shape[1]) > 1:
        paired = count // 2 * 2
        children = np.concatenate([level[:, 0:paired:2], level[:, 1:paired:2]])
        parents = _compress(_IV, children, 0, _BLOCK, _PARENT | (_ROOT if count == 2 else 0))
        level = np.concatenate([parents, level[:, paired:]], axis=1)
    return _hex(level)


def _hex(root: Words) -> str:
    return root.astype("<u4").tobytes().hex()


def _chunk_values(data: bytes, count: int, first: int, last_flags: int) -> Words:
    """The chaining values of `count` chunks of equal length, numbered from `first`."""
    length = len(data) // count
    blocks = max(1, ceil_div(length, _BLOCK))
    words = np.frombuffer(data.ljust(count * blocks * _BLOCK, b"\0"), "<u4").reshape(count, blocks, 16)
    values, counters = _IV, np.arange(first, first + count, dtype=np.uint32)
    for block in range(blocks):
        flags = (_CHUNK_START if block == 0 else 0) | (_CHUNK_END | last_flags if block == blocks - 1 else 0)
        values = _compress(values, words[:, block].T.copy(), counters, min(_BLOCK, length - block * _BLOCK), flags)
    return values


def _compress(values: Words, message: Words, counters: Words | int, length: int, flags: int) -> Words:
    state = np.empty((16, message.shape[1]), np.uint32)
    state[:8], state[8:] = values, _IV
    # The first departure: BLAKE3 puts these in place of the IV's second half. A counter's high word is 0 below 4 TiB.
    state[12] ^= counters
    state[14] ^= length
    state[15] ^= flags
    a, b, c, d = np.split(state, 4)
    for _ in range(_ROUNDS):
        # Rolling the rows turns the state's diagonals into columns, and back.
        for words, turn in ((message[:8], -1), (message[8:], 1)):
            for added, d_bits, b_bits in ((words[0::2], 16, 12), (words[1::2], 8, 7)):
                a += b
                a += added
                _mix(d, a, d_bits)
                c += d
                _mix(b, c, b_bits)
            b, c, d = (np.roll(rows, turn * steps, axis=0) for steps, rows in enumerate((b, c, d), start=1))
        message = message[_PERMUTATION]
    # The second: the root's two halves are not folded together.
    return np.concatenate([a, b] if flags & _ROOT else [a ^ c, b ^ d])


def _mix(target: Words, other: Words, bits: int) -> None:
    """XOR, then rotate to the right."""
    target ^= other
    wrapped = target << (32 - bits)
    target >>= bits
    target |= wrapped
