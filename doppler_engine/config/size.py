"""How large a config may grow, whether by its text, its aliases or its interpolations."""

from dataclasses import dataclass
from typing import Any

from doppler_engine.errors import InputError
from doppler_engine.limits import MAX_CONFIG_CHARACTERS, MAX_CONFIG_LEVELS, MAX_CONFIG_VALUES


@dataclass
class SizeCounter:
    """Counts a shared part at each use, and stops at the first value past a limit."""

    what: str
    values: int = 0
    characters: int = 0

    def count(self, characters: int, level: int, values: int = 1) -> None:
        self.values += values
        self.characters += characters
        for amount, most, unit in (
            (level, MAX_CONFIG_LEVELS, "levels"),
            (self.values, MAX_CONFIG_VALUES, "values"),
            (self.characters, MAX_CONFIG_CHARACTERS, "characters"),
        ):
            if amount > most:
                cure = "" if unit == "levels" else "; prompts and schemas can have files of their own"
                raise InputError(f"{self.what} has more than {most:,} {unit}{cure}")

    def count_tree(self, node: Any, level: int = 0) -> None:
        self.count(len(node) if isinstance(node, str) else 0, level)
        if isinstance(node, dict):
            self.count(sum(len(str(key)) for key in node), level, values=0)
        for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
            self.count_tree(child, level + 1)
