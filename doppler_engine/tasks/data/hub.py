"""Data sets in the hub's layout. The `datasets` library says which files make a split, and our readers read them."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from doppler_engine.errors import InputError, RunError, did_you_mean, refuse
from doppler_engine.storage import cache_folder, write_json, writing
from doppler_engine.textfile import read_json_object

log = logging.getLogger(__name__)

# The builder's settings that change nothing about the rows. A data set that has any other is refused.
_HARMLESS = {"name", "version", "data_dir", "data_files", "description", "features"}


def fetch_split(key: str, name: str, subset: str | None, split: str, revision: str) -> tuple[list[Path], str]:
    """The split's files in the hub's cache, and their commit. Once they are there, no network is needed."""
    listing = cache_folder("datasets") / f"{_digest(name, subset, split, revision)}.json"
    with suppress(InputError, KeyError):
        known = read_json_object(listing)
        if all(path.is_file() for path in map(Path, known["files"])):
            return list(map(Path, known["files"])), known["commit"]
    from huggingface_hub import HfApi, hf_hub_download

    _library(key, name)
    log.info("downloading from %s", name)
    with _hub_errors(key, name, revision):
        commit = str(HfApi().dataset_info(name, revision=None if revision == "auto" else revision).sha)
        urls = _split_files(key, name, subset, split, commit)
        if outside := [url for url in urls if not url.startswith(f"hf://datasets/{name}@{commit}/")]:
            raise refuse(f"{key}.source", f"{name} keeps {outside[0]} elsewhere, so no commit pins it")
        inside = (url.partition(f"@{commit}/")[2] for url in urls)
        files = [hf_hub_download(name, each, repo_type="dataset", revision=commit) for each in inside]
    with writing(listing):
        listing.parent.mkdir(parents=True, exist_ok=True)
    for alias in (revision, commit):
        write_json(listing.with_stem(_digest(name, subset, split, alias)), {"commit": commit, "files": files})
    return list(map(Path, files)), commit


def local_split(key: str, folder: Path, subset: str | None, split: str) -> list[Path]:
    """For a copy of a data set's repository."""
    with _hub_errors(key, str(folder), None):
        return list(map(Path, _split_files(key, str(folder), subset, split, None)))


def _digest(*parts: str | None) -> str:
    from huggingface_hub import constants

    return hashlib.sha256(json.dumps([constants.HF_HUB_CACHE, *parts]).encode()).hexdigest()


def _library(key: str, name: str) -> Any:
    try:
        import datasets
    except ImportError as error:
        problem = f"{name} is no data file, and a hub data set needs: pip install 'doppler-engine[datasets]'"
        raise refuse(f"{key}.source", problem) from error
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # which would call on a second host
    return datasets


def _split_files(key: str, source: str, subset: str | None, split: str, commit: str | None) -> list[str]:
    try:
        config = _library(key, source).load_dataset_builder(source, subset, revision=commit).config
    except ValueError as error:
        raise refuse(f"{key}.subset", " ".join(str(error).partition("\nExample")[0].split())) from error
    stock = type(config)()
    for name in (field.name for field in fields(config) if field.name not in _HARMLESS):
        if getattr(config, name) != getattr(stock, name) and (name, getattr(config, name)) != ("sep", "\t"):
            raise refuse(f"{key}.source", f"{source} is read with `{name}`, which is not supported; save it as Parquet")
    if split not in (splits := {str(name): files for name, files in config.data_files.items()}):
        raise refuse(f"{key}.split", f"must be one of {', '.join(splits)}, not {split!r}{did_you_mean(split, splits)}")
    return list(splits[split])


@contextmanager
def _hub_errors(key: str, name: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

    from doppler_engine.artifacts.hub import http_refusal

    try:
        yield
    except (InputError, RunError):
        raise
    except GatedRepoError as error:
        raise InputError(f"{name} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except RevisionNotFoundError as error:
        raise refuse(f"{key}.revision", f"{name} has no revision {revision!r}") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        problem = f"{name!r} is neither a file nor a data set on the hub; for a private one, run `hf auth login`"
        raise refuse(f"{key}.source", problem) from error
    except Exception as error:  # both libraries, and their HTTP client, have errors of their own
        reason = str(error).strip().partition("\n")[0]
        raise http_refusal(name, error) or refuse(f"{key}.source", f"cannot get {name}: {reason}") from error
