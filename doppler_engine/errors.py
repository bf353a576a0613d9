"""Errors whose message is written for the user: the cause, and the cure where there is one."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NamedTuple


class DopplerError(Exception):
    """Base of every error that the engine raises on purpose."""


class InputError(DopplerError):
    """A config, prompt or checkpoint cannot be used. The command exits with 2."""


class RunError(DopplerError):
    """Valid input failed while it ran. The command exits with 1."""


class MigrationError(RunError):
    """A sequence's pages could not move to or from the host. Everything is as it was before."""


class Fault(NamedTuple):
    key: str
    problem: str


class ConfigError(InputError):
    """A refused config, with every fault that was found in it."""

    def __init__(self, faults: Iterable[Fault], advice: str = "") -> None:
        self.faults = tuple(faults)
        self.advice = advice
        super().__init__(self.faults, advice)

    def __str__(self) -> str:
        count = "1 fault" if len(self.faults) == 1 else f"{len(self.faults)} faults"
        lines = [f"the config has {count}:", *(f"  {key}: {problem}" for key, problem in self.faults), self.advice]
        return "\n".join(lines).rstrip()


@contextmanager
def reading(path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error


def refuse(key: str, problem: str) -> ConfigError:
    return ConfigError([Fault(key, problem)])


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suggestion to append to a message, or nothing when no known word is close."""
    nearest = get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""
