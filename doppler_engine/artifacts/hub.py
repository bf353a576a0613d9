"""Files from the Hugging Face hub. The cache is asked first, so a cached model needs no network."""

import errno
import glob
import logging
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path, PurePosixPath

from huggingface_hub import constants, get_cached_repo_tree, get_session, hf_hub_url, snapshot_download
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]  # public, though not in __all__

from doppler_engine.errors import DopplerError, InputError, RunError, refuse

log = logging.getLogger(__name__)

_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
# A model runs without these, but with other stop tokens or prompts. Transformers too notes whether a model has them.
_SILENT_IF_ABSENT = ("generation_config.json", "tokenizer_config.json")


def fetch(repository: str, revision: str, names: Sequence[str]) -> Path:
    """The snapshot folder, named after its commit, with those of `names` that the repository has."""

    def snapshot(cached_only: bool) -> Path:
        patterns = list(map(glob.escape, names))
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=patterns, local_files_only=cached_only)
        )

    try:
        if not _in_doubt(repository, folder := snapshot(cached_only=True), names):
            return folder
    except HFValidationError as error:
        raise refuse("model.source", f"{repository!r} is neither a folder nor a hub id such as owner/name") from error
    except OSError:
        pass  # not cached, or only in part
    log.info("downloading from %s", repository)
    try:
        folder = snapshot(cached_only=False)
    except GatedRepoError as error:
        raise InputError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except RevisionNotFoundError as error:
        raise refuse("model.revision", f"{repository} has no revision {revision!r}") from error
    except RepositoryNotFoundError as error:
        problem = f"{repository!r} is neither a folder nor a model on the hub; for a private one, run `hf auth login`"
        raise refuse("model.source", problem) from error
    except Exception as error:  # the hub's HTTP client has errors of its own
        reason = str(error).strip().partition("\n")[0]
        if refusal := http_refusal(repository, error):
            raise refusal from error
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            raise RunError(
                f"cannot write {repository} to the hub's cache in {constants.HF_HUB_CACHE}: {error.strerror}"
            ) from error
        if not isinstance(error, LocalEntryNotFoundError):
            raise RunError(f"the download of {repository} broke off: {reason}; run the command again") from error
        raise InputError(
            f"{repository} is not a folder, is not cached, and could not be downloaded: {reason}"
        ) from error
    # Without the hub and without a listing, snapshot_download returns whatever is cached.
    doubtful = _in_doubt(repository, folder, names)
    if needed := [name for name in doubtful if PurePosixPath(name).name in _SILENT_IF_ABSENT]:
        raise InputError(
            f"{repository} is cached only in part, and the hub cannot be asked for {', '.join(needed)}. Run this once "
            f"with access to the hub; if the model has no such file, give its folder as the source: {folder}"
        )
    if doubtful:
        log.warning("cannot ask the hub whether %s has %s; using only what is cached", repository, ", ".join(doubtful))
    return folder


def peek(repository: str, commit: str, name: str, size: int) -> bytes:
    """A file's first bytes, or none. It is left to the download that follows to report what is wrong."""
    url, headers = hf_hub_url(repository, name, revision=commit), build_hf_headers() | {"Range": f"bytes=0-{size - 1}"}
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    # The hub's HTTP client has errors of its own.
    with suppress(Exception), get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        return next(response.raise_for_status().iter_bytes(size))
    return b""


def http_refusal(repository: str, error: BaseException | None) -> DopplerError | None:
    """The hub's client reports most HTTP errors as a bad connection, and keeps the real one as the cause."""
    while error and not isinstance(error, HfHubHTTPError):
        error = error.__cause__
    if not isinstance(error, HfHubHTTPError):
        return None
    status = error.response.status_code
    answer = f"the hub answered {status} for {repository}: {error.server_message or error.response.reason_phrase}"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return InputError(f"{answer}; check the token that `hf auth whoami` shows, and any proxy")
    return RunError(f"{answer}; run the command again later")


def _in_doubt(repository: str, snapshot: Path, names: Sequence[str]) -> list[str]:
    """The files that are neither cached nor known not to exist. Another program may have cached only some."""
    cached, commit = snapshot.parents[1], snapshot.name
    absent = [name for name in names if not (snapshot / name).is_file()]
    try:
        listed = {file.path for file in get_cached_repo_tree(repository, revision=commit, cache_dir=cached.parent)}
    except CachedRepoTreeNotFoundError:
        return [name for name in absent if not (cached / ".no_exist" / commit / name).is_file()]
    return [name for name in absent if name in listed]
