"""Putting a manifest's adapters in place of those of the manifest before it."""

from pathlib import Path
from typing import TYPE_CHECKING

from doppler_engine.config.sections import HotSwapConfig
from doppler_engine.engine.loaded_model import LoadedModel
from doppler_engine.errors import InputError
from doppler_engine.loading.adapters import AdapterSet

if TYPE_CHECKING:
    from doppler_engine.artifacts.adapters.bundle import Bundle


class HotSwapper:
    """`cryptography` is imported only once there is one of these."""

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

    def apply(self, bundle: "Bundle", model: LoadedModel) -> list[str]:
        """On the model's own thread. Returns the names of the bundle's adapters."""
        if self.active:
            _refuse_rollback(self.active, bundle)
        outgoing = self.active.adapters if self.active else ()
        kept = {name: each for name, each in model.setup.adapters.named.items() if each[0] not in outgoing}
        incoming = {adapter.name: (adapter, self._policy.scale) for adapter in bundle.adapters}
        model.use_adapters(AdapterSet(kept | incoming))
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
