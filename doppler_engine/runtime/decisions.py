"""A record of each value that a config left open."""

import json
import logging
from dataclasses import dataclass, field
from typing import Any, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass
class Decisions:
    made: list[dict[str, Any]] = field(default_factory=list)

    def note(self, key: str, value: T, reason: str) -> T:
        self.made.append({"key": key, "value": value, "reason": reason})
        log.info("%s = %s (%s)", key, value if isinstance(value, str) else json.dumps(value), reason)
        return value
