"""The LoRA adapters that are in use, and swapping them for those of a signed manifest."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from doppler_engine.artifacts.adapters.adapter import AdapterTemplate, LoraAdapter
from doppler_engine.config.sections import HotSwapConfig
from doppler_engine.errors import InputError, did_you_mean
from doppler_engine.graph.adaptation import Adaptation, refuse_misfit
from doppler_engine.graph.graph import Graph

log = logging.getLogger(__name__)

if TYPE_CHECKING:
    from doppler_engine.artifacts.adapters.bundle import Bundle

Scaled = tuple[LoraAdapter, float]


class AdapterSet:
    """The adapters that requests can use, by name. Immutable, so running requests keep theirs."""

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
        """The named adapters, or all for None. They apply in this set's order, not in that of `names`."""
        self.refuse_unknown(names or ())
        if not (key := tuple(name for name in self.named if names is None or name in names)):
            return None
        return self._chosen.setdefault(key, Adaptation(tuple(self.named[name] for name in key)))

    def check(self, graph: Graph, source: str, checked: "AdapterSet") -> None:
        """Refuses an adapter outside `checked` that does not fit the model. Another base model's name only warns."""
        for adapter, _ in (scaled for scaled in self.named.values() if scaled not in checked.named.values()):
            refuse_misfit(adapter, graph)
            if _letters(PurePath(adapter.base_model or "").name) not in _letters(source):
                log.warning(
                    "the adapter %s was made for %s, and is applied to %s", adapter.name, adapter.base_model, source
                )

    def templates(self) -> list[tuple[str, AdapterTemplate]]:
        return [(name, adapter.template) for name, (adapter, _) in self.named.items() if adapter.template]

    def refuse_unknown(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.named:
                known = ", ".join(self.named) or "none"
                raise InputError(f"there is no adapter {name!r} (loaded: {known}){did_you_mean(name, self.named)}")


def _letters(name: str) -> str:
    return re.sub("[^a-z0-9]", "", name.lower())


class HotSwapper:
    """Fetches signed bundles and swaps them in. `cryptography` is imported only when one is made."""

    def __init__(self, policy: HotSwapConfig) -> None:
        from doppler_engine.artifacts.adapters.signing import read_public_key

        for signer in policy.trusted_signers:
            read_public_key(Path(signer.public_key))
        self._policy = policy
        self.active: Bundle | None = None

    def fetch(self, location: str) -> "Bundle":
        """The slow half: downloads and checks. It changes nothing, and may run on any thread."""
        from doppler_engine.artifacts.adapters.bundle import fetch_bundle

        return fetch_bundle(location, self._policy)

    def apply(self, bundle: "Bundle", current: AdapterSet, use: Callable[[AdapterSet], None]) -> list[str]:
        """Calls `use` with the new set. Returns the names of the bundle's adapters."""
        if self.active:
            _refuse_rollback(self.active, bundle)
        outgoing = self.active.adapters if self.active else ()
        kept = {name: each for name, each in current.named.items() if each[0] not in outgoing}
        incoming = {adapter.name: (adapter, self._policy.scale) for adapter in bundle.adapters}
        use(AdapterSet(kept | incoming))
        self.active = bundle
        return list(incoming)


def _refuse_rollback(active: "Bundle", offered: "Bundle") -> None:
    """Versions of different bundles cannot be ordered, so taking another bundle would be a way back."""
    refusal = f"version {offered.version} of {offered.id} is refused"
    if offered.id != active.id:
        raise InputError(f"{refusal}: the active bundle is {active.id}")
    if offered.rank < active.rank:
        raise InputError(f"{refusal}: it is older than the active version, {active.version}")
    contents = [{adapter.name: adapter.digest for adapter in bundle.adapters} for bundle in (active, offered)]
    if offered.rank == active.rank and contents[0] != contents[1]:
        raise InputError(f"{refusal}: that version is active, with other adapters; raise the version")
