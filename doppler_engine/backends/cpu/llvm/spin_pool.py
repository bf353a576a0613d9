"""Sharing a kernel's items among the threads. Waking one takes as long as a product, so they stay awake for a while."""

import ctypes
import sys
from collections import deque
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from doppler_engine.backends.cpu.llvm.code import ADDRESS, I32, I64, VOID, Array, Code, Number, Variable
from doppler_engine.backends.cpu.llvm.jit import Kernel, compile_kernel, is_x86
from doppler_engine.backends.cpu.threads import ThreadPool

# The words of the board on which a job is posted. Each counter has a cache line to itself.
_UNTAKEN, _UNFINISHED, _HANDFUL, _KERNEL, _ARGUMENTS, _WORDS = 0, 8, 16, 17, 18, 64
_IDLE_TURNS = 20_000  # a few tenths of a millisecond
# In multiplications. Less wakes no thread, and small items are taken by the handful.
_WORTH_SHARING = 100_000
Argument = NDArray[Any] | float
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class SpinPool:
    """Only one thread at a time may call `run`."""

    def __init__(self, workers: ThreadPool) -> None:
        self._workers = workers
        self._board = np.zeros(_WORDS, np.int64)
        self._address = address(self._board)
        self._lead, self._help = (_ENTRY(compile_kernel(role).address) for role in (_lead, _help))
        self._asleep = deque(range(workers.threads - 1))

    def run(self, kernel: Kernel, items: int, work: int, *arguments: Argument) -> None:
        """`work` is roughly the multiplications in all."""
        words = [address(each) if isinstance(each, np.ndarray) else each for each in arguments]
        self._board[_HANDFUL], self._board[_KERNEL] = max(1, _WORTH_SHARING * items // max(work, 1)), kernel.address
        kernel.arguments.pack_into(self._board.data, 8 * _ARGUMENTS, *words)
        if self._asleep and work >= _WORTH_SHARING:
            for _ in range(min(len(self._asleep), items - 1)):
                self._asleep.pop()
                self._workers.start(self._help_for_a_while)
        self._lead(self._address, items)

    def _help_for_a_while(self) -> None:
        self._help(self._address, _IDLE_TURNS)
        self._asleep.append(0)


def address(array: NDArray[Any]) -> int:
    assert array.flags.c_contiguous
    return array.ctypes.data


def _lead(code: Code) -> None:
    """Posts `item` items, and returns once all are done. A helper that has taken none is not waited for."""
    board, idle = code.arguments, Variable(code.integer(0))
    for counter in (_UNFINISHED, _UNTAKEN):
        _change(board, counter, "xchg", code.item)
    for _ in code.as_long_as(lambda: _read(board, _UNFINISHED).compare(">", 0)):
        _take_a_turn(code, idle)
        with code.when(idle.now.compare(">", _IDLE_TURNS)):  # a helper may be waiting for this very core
            code.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


def _help(code: Code) -> None:
    """Returns after `item` turns without work."""
    idle = Variable(code.integer(0))
    for _ in code.as_long_as(lambda: idle.now.compare("<", code.item)):
        _take_a_turn(code, idle)


def _take_a_turn(code: Code, idle: Variable) -> None:
    """The job is read only after items are taken, when it can no longer be replaced. Any size of handful will do."""
    board = code.arguments
    for _ in code.as_long_as(lambda: _read(board, _UNTAKEN).compare(">", 0)):
        left = _change(board, _UNTAKEN, "sub", handful := _read(board, _HANDFUL))
        with code.when(left.compare(">", 0)):
            kernel = board[_KERNEL].cast("inttoptr", ir.FunctionType(VOID, [ADDRESS, I64]).as_pointer())
            for item in code.range((left - handful).at_least(0), left, 1):
                code.builder.call(kernel.value, [board.after(_ARGUMENTS).address, item.value])
            _change(board, _UNFINISHED, "sub", handful.at_most(left))
        idle.now = code.integer(0)
    idle.now += 1
    if is_x86():
        code.call("llvm.x86.sse2.pause", VOID)
    else:
        code.call("llvm.aarch64.isb", VOID, I32(15))


def _read(board: Array, word: int) -> Number:
    return Number(board.code, board.code.builder.load_atomic(board.after(word).address, "acquire", 8, typ=I64))


def _change(board: Array, word: int, operation: str, operand: Number) -> Number:
    """Atomically. Gives the earlier value."""
    earlier = board.code.builder.atomic_rmw(operation, board.after(word).address, operand.value, "acq_rel")
    return Number(board.code, earlier)
