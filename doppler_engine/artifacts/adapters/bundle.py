"""Fetching a hot-swap manifest and its adapters. No file is parsed as an adapter until its digest is verified."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote, urljoin
from urllib.request import urlopen

from doppler_engine.artifacts.adapters import peft
from doppler_engine.artifacts.adapters.adapter import LoraAdapter
from doppler_engine.artifacts.adapters.signing import is_signed_by, read_public_key
from doppler_engine.artifacts.adapters.sources import open_adapter
from doppler_engine.artifacts.digests import file_digest
from doppler_engine.artifacts.manifest import inside_name
from doppler_engine.config.paths import is_url
from doppler_engine.config.schema import refuse_invalid
from doppler_engine.config.sections import HotSwapConfig
from doppler_engine.errors import InputError, RunError
from doppler_engine.storage import cache_folder
from doppler_engine.textfile import read_json_object

SCHEMA = "hot_swap_manifest.json"

_MAX_MANIFEST_BYTES = 1 << 20
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class Bundle:
    id: str
    version: str
    adapters: tuple[LoraAdapter, ...]

    @property
    def rank(self) -> tuple[int, ...]:
        """The version as a sort key. 1.2 equals 1.2.0."""
        return tuple(map(int, re.sub(r"(\.0+)+$", "", self.version).split(".")))


def fetch_bundle(location: str, policy: HotSwapConfig) -> Bundle:
    """Fetches and verifies a bundle. It reads a private copy, so no file can change between its check and its use."""
    with _private_folder() as scratch:
        described, folder = Path(scratch, "manifest"), Path(scratch, "files")
        try:
            _copy(location, described, _MAX_MANIFEST_BYTES, policy)
            manifest = read_json_object(described)
            refuse_invalid(manifest, SCHEMA)
            _refuse_untrusted(manifest, location, policy)
            names = _copy_artifacts(manifest, location, folder, policy)
            adapters = tuple(_adapters(manifest["bundleId"], folder, names, location))
        except InputError as error:
            reason = str(error).replace(f"{folder}/", "").replace(str(folder), ".").replace(str(described), "it")
            raise InputError(f"the manifest {location} is refused: {reason}") from error
    return Bundle(manifest["bundleId"], manifest["version"], adapters)


def _private_folder() -> tempfile.TemporaryDirectory[str]:
    parent = cache_folder("bundles")
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(dir=parent)
    except OSError as error:
        raise RunError(f"cannot write {parent}: {error.strerror}; set XDG_CACHE_HOME to another folder") from error


def _refuse_untrusted(manifest: dict[str, Any], location: str, policy: HotSwapConfig) -> None:
    if "signature" not in manifest:
        if is_url(location):
            raise InputError("it is not signed, and one from a URL must be")
        if not policy.allow_unsigned_local:
            raise InputError("it is not signed; sign it, or set hot_swap.allow_unsigned_local=true")
        return
    signer = manifest.get("signerId")
    if not (keys := [Path(each.public_key) for each in policy.trusted_signers if each.id == signer]):
        raise InputError(f"its signer {signer!r} is not among hot_swap.trusted_signers")
    if not any(is_signed_by(manifest, read_public_key(key)) for key in keys):
        raise InputError(f"its signature is not {signer}'s: it was changed, or signed with another key")


def _copy_artifacts(manifest: dict[str, Any], location: str, folder: Path, policy: HotSwapConfig) -> list[str]:
    names, room = [], policy.max_bytes
    for artifact in manifest["artifacts"]:
        names.append(name := inside_name(artifact["path"], "it"))
        source = urljoin(location, quote(name)) if is_url(location) else str(Path(location).parent / name)
        room -= _copy(source, folder / name, room, policy)
        actual = file_digest(folder / name, artifact.get("hashAlgorithm", "sha256"))
        if actual != artifact["hash"].lower():
            raise InputError(f"{name} has the digest {actual}, but should have {artifact['hash']}")
    return names


def _copy(source: str, target: Path, most: int, policy: HotSwapConfig) -> int:
    size = 0
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            urlopen(source, timeout=policy.timeout_seconds) if is_url(source) else Path(source).open("rb") as original,
            target.open("xb") as copy,
        ):
            for piece in iter(partial(original.read, _PIECE_BYTES), b""):
                if (size := size + len(piece)) > most:
                    raise InputError(f"{source} is larger than the {most:,} bytes left for it (hot_swap.max_bytes)")
                copy.write(piece)
            if missing := getattr(original, "length", None):  # HTTP's client takes a closed connection for the end
                raise InputError(f"cannot fetch {source}: the download broke off with {missing:,} bytes to go")
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"cannot fetch {source}: {getattr(error, 'strerror', None) or error}") from error
    return size


def _adapters(bundle_id: str, folder: Path, names: list[str], location: str) -> Iterator[LoraAdapter]:
    """A PEFT folder is named after its path in the bundle, or after the bundle if it is the top one."""
    unused, taken = {folder / name for name in names}, set()
    for path in (PurePosixPath(name) for name in names if name.endswith(".json")):
        adapter = open_adapter(str(folder / (path.parent if path.name == peft.CONFIG else path)))
        name = adapter.name if path.name != peft.CONFIG else str(path.parent) if path.parent.name else bundle_id
        if name in taken:
            raise InputError(f"it lists two adapters named {name}")
        taken.add(name)
        unused -= set(adapter.files)
        yield replace(adapter, name=name, source=f"{name} of {location}", files=())
    if unused:
        raise InputError(f"it lists {min(unused)}, which belongs to no adapter")
