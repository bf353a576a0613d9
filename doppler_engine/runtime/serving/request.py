"""What a client asks for, and the ways in which that is turned down."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from doppler_engine.errors import InputError, RunError
from doppler_engine.runtime.records import Record


@dataclass(frozen=True)
class ClientRequest:
    """Its values are of the right types and ranges. What is None, or not in `sampling`, comes from the config."""

    model: str | None
    records: list[Record]  # a `prompt` gets no chat template
    samples: int | None
    seed: int | None  # but for this: None draws a fresh one
    sampling: Mapping[str, Any]  # as in a config, except that `max_tokens` may be 0
    form: dict[str, Any] | Literal["text"] | None  # a JSON Schema, or free text
    scores_prompts: bool
    streams: bool


class RequestError(InputError):
    """`part` names the field of the Request, or of its `sampling`, that is at fault."""

    def __init__(self, part: str, problem: str) -> None:
        super().__init__(problem)
        self.part = part


class UnknownModelError(RequestError):
    pass


class TooLongError(RequestError):
    pass


class StoppedError(RunError):
    """The request was sound, but the service ended first."""
