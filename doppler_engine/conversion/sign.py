"""`doppler keygen` and `doppler sign`: key pairs, and signed hot-swap manifests."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from doppler_engine.artifacts.adapters.bundle import SCHEMA
from doppler_engine.artifacts.adapters.signing import new_key, signature_of
from doppler_engine.artifacts.adapters.sources import open_adapter
from doppler_engine.artifacts.digests import file_sha256
from doppler_engine.config.schema import find_faults, refuse_invalid
from doppler_engine.errors import InputError
from doppler_engine.storage import write_json, writing
from doppler_engine.textfile import read_json_object


def make_keys(name: Path) -> tuple[Path, Path]:
    """Writes a key pair. Returns the private key's file, which only its owner can read, and the public key's."""
    private, public = (name.with_name(f"{name.name}.{kind}.jwk") for kind in ("private", "public"))
    if taken := [path for path in (private, public) if path.exists()]:
        raise InputError(f"{taken[0]} exists, and a key is never overwritten")
    key = new_key()
    with writing(private), open(private, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(json.dumps(key, indent=2) + "\n")
    write_json(public, {field: value for field, value in key.items() if field != "d"})
    return private, public


def sign(manifest: Path, sources: Sequence[Path], bundle_id: str, version: str, signer: str, key: Path) -> None:
    if manifest.exists() and find_faults(read_json_object(manifest), SCHEMA):
        raise InputError(f"{manifest} exists and is not a hot-swap manifest, so it is not overwritten")
    folder = manifest.resolve().parent
    files = dict.fromkeys(file for source in sources for file in open_adapter(str(source.resolve())).files)
    if outside := [file for file in files if not file.is_relative_to(folder)]:
        raise InputError(f"{outside[0]} is outside the manifest's folder, {folder}; copy the adapter there")
    artifacts = [
        {"path": file.relative_to(folder).as_posix(), "hash": file_sha256(file), "hashAlgorithm": "sha256"}
        for file in files
    ]
    content: dict[str, Any] = {"bundleId": bundle_id, "version": version, "artifacts": artifacts, "signerId": signer}
    refuse_invalid(content, SCHEMA)
    write_json(manifest, content | {"signature": signature_of(content, key)})
