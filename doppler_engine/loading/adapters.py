"""The adapters in use, by name. A sequence keeps the adaptation that it started with, whatever happens here."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath

from doppler_engine.artifacts.adapters.adapter import LoraAdapter
from doppler_engine.errors import InputError, did_you_mean
from doppler_engine.graph.adaptation import Adaptation

log = logging.getLogger(__name__)

Scaled = tuple[LoraAdapter, float]


class AdapterSet:
    """It never changes. Loading or unloading makes another."""

    def __init__(self, named: Mapping[str, Scaled]) -> None:
        self.named = dict(named)
        self._chosen: dict[tuple[str, ...], Adaptation] = {}

    @classmethod
    def of(cls, adapters: Iterable[Scaled]) -> "AdapterSet":
        """The second adapter of one name is NAME-2, and so on."""
        named: dict[str, Scaled] = {}
        for adapter, scale in adapters:
            name, number = adapter.name, 1
            while name in named:
                number += 1
                name = f"{adapter.name}-{number}"
            named[name] = adapter, scale
        return cls(named)

    def choose(self, names: Sequence[str] | None) -> Adaptation | None:
        """None chooses all. Their order here counts, not that of `names`."""
        self.refuse_unknown(names or ())
        if not (key := tuple(name for name in self.named if names is None or name in names)):
            return None
        return self._chosen.setdefault(key, Adaptation(tuple(self.named[name] for name in key)))

    def refuse_unknown(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.named:
                known = ", ".join(self.named) or "none"
                raise InputError(f"there is no adapter {name!r} (loaded: {known}){did_you_mean(name, self.named)}")


def warn_of_other_base(adapter: LoraAdapter, source: str) -> None:
    """Only a warning, since a model's files may go by any name."""
    theirs = _letters(PurePath(adapter.base_model or "").name)
    if theirs not in _letters(source):
        log.warning("the adapter %s was made for %s, and is applied to %s", adapter.name, adapter.base_model, source)


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())
