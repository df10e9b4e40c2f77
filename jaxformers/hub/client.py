"""Questions to the Hub, through huggingface-hub, and the words for their failures.

Its versions raise the errors of three HTTP libraries, which share no base but `Exception`.
"""

import time
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_backoff

from jaxformers.errors import CheckpointError

# sentence-transformers puts one of these before a bare name, so that is how its models are known.
_IMPLIED_OWNERS = ("sentence-transformers", "cross-encoder")
# Seconds before each new try of a broken connection. They are few, since the machine may have no network.
_WAITS = (0.25, 1.0)
_BUSY = (429, 500, 502, 503, 504)
_KEEPS_LISTINGS = tuple(map(int, hub.__version__.split(".")[:2])) >= (1, 23)


def cached_folder(name: str, revision: str | None) -> Path | None:
    """The snapshot that the cache has for a revision, if it holds any file."""
    try:
        folder = Path(hub.snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
    except errors.LocalEntryNotFoundError:
        return None
    return folder if folder.parent.name == "snapshots" and any(path.is_file() for path in folder.rglob("*")) else None


def cached_listing(name: str, commit: str) -> frozenset[str] | None:
    """The names of all the commit's files, which huggingface-hub notes in some downloads from 1.23 on."""
    if not _KEEPS_LISTINGS:
        return None
    try:
        return frozenset(file.path for file in hub.get_cached_repo_tree(name, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return None


def listing(name: str, commit: str) -> frozenset[str] | None:
    """The names of all the commit's files. Mirrors may not list them, and the Hub limits how often it does."""
    try:
        info = hub.model_info(name, revision=commit, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:
        return None
    return frozenset(file.rfilename for file in info.siblings) if info.siblings and info.sha == commit else None


def commit_of(name: str, file: str, revision: str | None) -> str | None:
    """The commit that the Hub would serve a file from. Unlike a download, it moves no branch of the cache."""
    url = hub.hf_hub_url(name, file, revision=revision)
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    for wait in _WAITS:
        try:
            return hub.get_hf_file_metadata(url, timeout=timeout).commit_hash
        except (errors.OfflineModeIsEnabled, errors.HFValidationError):
            raise
        except Exception as error:
            if status(error) in _BUSY:
                http_backoff("HEAD", url, headers=build_hf_headers(), timeout=timeout, retry_on_status_codes=_BUSY)
                break
            if status(error) is not None:
                raise
        time.sleep(wait)
    return hub.get_hf_file_metadata(url, timeout=timeout).commit_hash


def serves(name: str, file: str, revision: str | None) -> bool:
    try:
        commit_of(name, file, revision)
    except errors.HfHubHTTPError as error:
        # Mirrors answer with a bare 404, where the Hub says what it is that it lacks.
        lacks_more = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        if status(error) != 404 or lacks_more:
            raise
        return False
    return True


def download(name: str, file: str, revision: str | None) -> Path:
    return Path(hub.hf_hub_download(name, file, revision=revision))


def status(error: BaseException) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def reason(error: BaseException) -> str:
    """In one line, with the Hub's own words where it gave any."""
    cause = _cause(error)
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if code := status(cause):
        said = " ".join((getattr(cause, "server_message", None) or "").split()).rstrip(".")
        return f"HTTP {code}: {said:.400}" if said else f"HTTP {code}"
    return str(cause).strip().split("\n")[0].rstrip(".") or type(cause).__name__


def fetch_error(name: str, what: str, error: BaseException) -> CheckpointError:
    cause = _cause(error)
    if isinstance(cause, errors.GatedRepoError):
        return CheckpointError(
            f"{name} is gated ({reason(error)}). Ask for access at {constants.ENDPOINT}/{name}, "
            "and log in with `hf auth login`."
        )
    if status(cause) == 404:
        advice = f"If the Hub has dropped the cached commit, `hf download {name}` fetches the newest."
    elif isinstance(cause, OSError) and cause.filename:
        advice = f"Check that the cache, {constants.HF_HUB_CACHE}, can be written."
    else:
        advice = "Check the connection and try again, or give a folder."
    return CheckpointError(
        f"{what} is not cached and could not be fetched from the Hugging Face Hub ({reason(error)}). {advice}"
    )


def open_error(name: str, revision: str | None, error: BaseException) -> CheckpointError:
    """For a model of which nothing is cached."""
    cause = _cause(error)
    if isinstance(cause, errors.HFValidationError):
        return CheckpointError(f"{name!r} is neither a folder nor a Hugging Face name.")
    if isinstance(cause, errors.RevisionNotFoundError):
        return CheckpointError(f"{name} has no such revision on the Hugging Face Hub: {revision or 'main'}.")
    if status(cause) in (401, 403, 404) and not isinstance(cause, errors.GatedRepoError):
        return not_served(name, reason(error))
    return fetch_error(name, name, error)


def not_served(name: str, why: str) -> CheckpointError:
    if "/" in name:
        advice = "Check the name, or log in with `hf auth login` if the model is private."
    elif full_name := _full_name(name):
        advice = f"Did you mean {full_name!r}?"
    else:
        advice = "A full name starts with its owner, as in 'sentence-transformers/all-MiniLM-L6-v2'."
    return CheckpointError(f"{name} is not a folder, and the Hugging Face Hub does not serve it ({why}). {advice}")


def _full_name(name: str) -> str | None:
    for owner in _IMPLIED_OWNERS:
        try:
            commit_of(f"{owner}/{name}", "config.json", None)
        except Exception:
            continue
        return f"{owner}/{name}"
    return None


def _cause(error: BaseException) -> BaseException:
    """A download that fails reports only that the cache lacks the file, and chains what went wrong."""
    return error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error
