"""Making the n-th call of some kind fail."""

import errno
import io
import os
from pathlib import Path


class Killed(BaseException):
    """With every later change to a file refused too, the disk is left as `kill -9` leaves it."""


class Trap:
    """Call number `point` raises, and so do all later ones if the fault lasts. With no point, it only counts."""

    def __init__(self, error, lasts, point=None):
        self.error, self.lasts, self.point, self.calls = error, lasts, point, 0

    @property
    def has_sprung(self):
        return self.point is not None and self.calls > self.point

    def check(self):
        number, self.calls = self.calls, self.calls + 1
        if number == self.point or (self.lasts and self.has_sprung):
            raise self.error()

    def set_on(self, patch, owner, *names):
        for name in names:
            patch.setattr(owner, name, self._before(getattr(owner, name)))

    def _before(self, function):
        def guarded(*arguments, **options):
            self.check()
            return function(*arguments, **options)

        return guarded


def _system_error(code):
    return lambda: OSError(code, os.strerror(code))


# What is raised, whether it lasts, and whether it also stops files from being removed.
DISK_FAULTS = {
    "full": (_system_error(errno.ENOSPC), True, False),
    "read-only": (_system_error(errno.EROFS), True, True),
    "ctrl-c": (KeyboardInterrupt, False, False),
    "kill": (Killed, True, True),
}


def trap_disk(patch, fault, point):
    """Every change to a file is a call. A write that fails has written its first half."""
    error, lasts, stops_removal = DISK_FAULTS[fault]
    trap, plain_open, plain_unlink = Trap(error, lasts, point), Path.open, Path.unlink

    class Torn(io.FileIO):
        def write(self, data):
            written = 0 if lasts and trap.has_sprung else super().write(data[: len(data) // 2])
            trap.check()
            return written + super().write(data[written:])

    def open_(path, mode="r", *arguments, **options):
        if mode in ("r", "rb"):
            return plain_open(path, mode, *arguments, **options)
        trap.check()
        return Torn(path, mode) if mode in ("wb", "ab", "xb") else plain_open(path, mode, *arguments, **options)

    def unlink(path, missing_ok=False):
        if stops_removal and trap.has_sprung:
            raise error()
        plain_unlink(path, missing_ok)

    patch.setattr(Path, "open", open_)
    patch.setattr(Path, "unlink", unlink)
    trap.set_on(patch, Path, "mkdir", "rename", "replace", "touch")
    return trap
