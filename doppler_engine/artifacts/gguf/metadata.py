"""Typed access to a GGUF file's metadata."""

import reprlib
from typing import Any, TypeVar

from doppler_engine.errors import InputError

T = TypeVar("T")


class Metadata:
    """Remembers what was read, so that a setting which nothing understands is noticed."""

    def __init__(self, values: dict[str, Any], origin: object, prefix: str) -> None:
        self._values = values
        self._prefix = prefix
        self.origin = origin
        self.unread = {key for key in values if key.startswith(prefix)}

    def below(self, prefix: str) -> "Metadata":
        return Metadata(self._values, self.origin, f"{self._prefix}{prefix}.")

    def raw(self, key: str) -> Any:
        self.unread.discard(self._prefix + key)
        return self._values.get(self._prefix + key)

    def optional(self, key: str, kind: type[T]) -> T | None:
        return None if self.raw(key) is None else self.required(key, kind)

    def required(self, key: str, kind: type[T]) -> T:
        if type(value := self.raw(key)) is not kind:
            raise self.fault(key, f"of type {kind.__name__}")
        return value

    def count(self, key: str) -> int:
        if (value := self.required(key, int)) < 1:
            raise self.fault(key, "positive")
        return value

    def items(self, key: str, kind: type[T], length: int | None) -> list[T]:
        values = self.raw(key)
        # The items of a GGUF list all have one type.
        if (
            not isinstance(values, list)
            or length not in (None, len(values))
            or (values and type(values[0]) is not kind)
        ):
            raise self.fault(key, f"a list of {length or 'values'} of type {kind.__name__}")
        return values

    def fault(self, key: str, wanted: str) -> InputError:
        value = self.raw(key)
        problem = "is missing" if value is None else f"must be {wanted}, not {reprlib.repr(value)}"
        return InputError(f"{self.origin}: {self._prefix}{key} {problem}")
