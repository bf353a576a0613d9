"""Files from the Hugging Face hub. The cache is asked first, so a cached model needs no network."""

import errno
import logging
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from doppler_engine.errors import InputError, RunError, refuse

log = logging.getLogger(__name__)

_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


def fetch(repository: str, revision: str, names: Sequence[str]) -> Path:
    """The snapshot folder, named after its commit, with those of `names` that the repository has."""

    def snapshot(cached_only: bool) -> Path:
        return Path(
            snapshot_download(repository, revision=revision, allow_patterns=list(names), local_files_only=cached_only)
        )

    try:
        if _is_complete(folder := snapshot(cached_only=True), names):
            return folder
    except HFValidationError as error:
        raise refuse("model.source", f"{repository!r} is neither a folder nor a hub id such as owner/name") from error
    except OSError:
        pass  # not cached, or only in part
    log.info("downloading from %s", repository)
    try:
        return snapshot(cached_only=False)
    except GatedRepoError as error:
        raise InputError(f"{repository} is gated: accept its terms on the hub, then run `hf auth login`") from error
    except RevisionNotFoundError as error:
        raise refuse("model.revision", f"{repository} has no revision {revision!r}") from error
    except RepositoryNotFoundError as error:
        problem = f"{repository!r} is neither a folder nor a model on the hub; for a private one, run `hf auth login`"
        raise refuse("model.source", problem) from error
    except Exception as error:  # the hub's HTTP client has errors of its own
        reason = str(error).partition("\n")[0]
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            raise RunError(
                f"cannot write {repository} to the hub's cache in {constants.HF_HUB_CACHE}: {error.strerror}"
            ) from error
        if not isinstance(error, LocalEntryNotFoundError):
            raise RunError(f"the download of {repository} broke off: {reason}; run the command again") from error
        raise InputError(
            f"{repository} is not a folder, is not cached, and could not be downloaded: {reason}"
        ) from error


def _is_complete(snapshot: Path, names: Sequence[str]) -> bool:
    """Another program may have cached only some files. One that is not here must be known not to exist."""
    repository, commit = snapshot.parents[1], snapshot.name
    # With a cached listing of the repository, snapshot_download has checked this already.
    return (repository / "trees" / f"{commit}.json").is_file() or all(
        (snapshot / name).is_file() or (repository / ".no_exist" / commit / name).is_file() for name in names
    )
