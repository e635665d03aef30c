"""Finds a pretrained model's files, in a directory or on the Hub, and explains failed Hub requests."""

import errno
import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from finetune.errors import UserError, format_suggestion

HUB_TIMEOUT_SECONDS = 5
KNOWN_MODEL_IDS = (
    "openai-community/openai-gpt",
    "openai-community/gpt2",
    "openai-community/gpt2-medium",
    "openai-community/gpt2-large",
    "openai-community/gpt2-xl",
    "distilbert/distilgpt2",
    "EleutherAI/gpt-neo-125m",
    "EleutherAI/gpt-j-6b",
    "EleutherAI/pythia-70m",
    "EleutherAI/pythia-160m",
    "HuggingFaceTB/SmolLM2-135M",
    "Qwen/Qwen3-0.6B-Base",
)


@dataclass(frozen=True)
class ModelFiles:
    """One revision of a model. Hub files are downloaded on first access."""

    name: str
    directory: Path
    revision: str | None  # the Hub commit; None for a local directory

    @classmethod
    def resolve(cls, model: str | Path, revision: str | None = None) -> Self:
        """Locate a model, downloading only its config.json.

        Args:
            model: A local directory or a Hub id.
            revision: A Hub branch, tag or commit; by default `main`.

        Returns:
            The model's files, pinned to one commit if they are on the Hub.

        Raises:
            UserError: If the model does not exist, has no config.json, or cannot be downloaded.
        """
        name = str(model)
        directory = Path(model)
        if directory.is_dir():
            if not (directory / "config.json").is_file():
                raise UserError(f"model: the directory {directory} has no config.json.")
            return cls(name, directory, None)
        if directory.is_absolute() or name.startswith("."):
            sibling_models = (str(path.parent) for path in directory.parent.glob("*/config.json"))
            suggestion = format_suggestion(name, sibling_models)
            raise UserError(f"model: the directory {directory} does not exist.{suggestion}")
        config_path = _download_file(name, "config.json", revision)
        if config_path is None:
            raise UserError(f"model: '{name}' has no config.json on the Hub.{format_suggestion(name, KNOWN_MODEL_IDS)}")
        snapshot_directory = config_path.parent  # the cache names it after the commit
        return cls(name, snapshot_directory, snapshot_directory.name)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The parsed config.json."""
        try:
            return dict(json.loads((self.directory / "config.json").read_bytes()))
        except (ValueError, TypeError) as error:
            raise UserError(f"model: the config.json of '{self.name}' is corrupt: {error}") from error

    def fetch_first_file(self, *filenames: str) -> Path | None:
        """Return the first of `filenames` that the model has, or None. Local files take precedence, for offline use."""
        local_files_first = sorted(filenames, key=lambda filename: not (self.directory / filename).is_file())
        return next(filter(None, map(self.fetch_file, local_files_first)), None)

    def fetch_file(self, filename: str) -> Path | None:
        """Return the local path of `filename`, downloading it if necessary, or None if the model has no such file."""
        if (self.directory / filename).is_file():
            return self.directory / filename
        return _download_file(self.name, filename, self.revision) if self.revision else None


def _download_file(model_id: str, filename: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model_id, filename, revision=revision, etag_timeout=HUB_TIMEOUT_SECONDS))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        is_unknown_id = _find_cause(error, errors.RepositoryNotFoundError, errors.HFValidationError)
        may_be_misspelled = is_unknown_id and model_id not in KNOWN_MODEL_IDS
        suggestion = format_suggestion(model_id, KNOWN_MODEL_IDS) if may_be_misspelled else ""
        reason = explain_hub_error(error) or f"{type(error).__name__}: {error}"
        raise UserError(
            f"model: '{model_id}' is not a local directory, and its {filename} at revision {revision or 'main'} could "
            f"not be downloaded. {reason}{suggestion}"
        ) from error


def explain_hub_error(error: BaseException) -> str | None:
    """Return the cause of a failed Hub request and its fix, or None if `error` is not a recognized failure."""
    from huggingface_hub import errors

    if any(_is_disk_full(cause) for cause in _iterate_causes(error)):
        return "The disk of the Hugging Face cache is full. Free disk space, or set HF_HOME to another disk."
    if permission_error := _find_cause(error, PermissionError):
        return f"Permission was denied ({permission_error}). Set HF_HOME to a writable directory."
    if _find_cause(error, errors.OfflineModeIsEnabled):
        return "It is not in the cache, and offline mode is on. Unset HF_HUB_OFFLINE."
    if _find_cause(error, errors.HFValidationError):
        return "The name is not a valid Hub id."
    http_error = _find_cause(error, errors.HfHubHTTPError)
    if http_error and not isinstance(http_error, errors.RemoteEntryNotFoundError):  # datasets probes optional files
        return _explain_http_error(http_error)
    # By name, since the HTTP client's package differs between releases of huggingface_hub.
    for cause in _iterate_causes(error):
        if any(base.__name__ in ("TransportError", "ConnectionError") for base in type(cause).__mro__):
            return f"The Hub cannot be reached ({type(cause).__name__}). Check your connection."
    return None


def _explain_http_error(error: Any) -> str:
    from huggingface_hub import errors

    status_code = error.response.status_code
    if isinstance(error, errors.GatedRepoError):  # before its base class, RepositoryNotFoundError
        return "The repository is gated. Accept its terms on its Hub page, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return "The repository has no such revision. Set `revision` to one of its branches, tags or commits."
    is_token_invalid = "invalid credentials" in error.response.headers.get("X-Error-Message", "").lower()
    if isinstance(error, errors.RepositoryNotFoundError) and not is_token_invalid:
        return "The Hub has no such repository. Check the name; for a private one, run `hf auth login` or set HF_TOKEN."
    if status_code == 401:
        return "The Hub rejected the access token (HTTP 401). Correct or unset HF_TOKEN, or run `hf auth login`."
    if status_code == 403:
        return f"The Hub denied access (HTTP 403: {error.server_message}). Check the access token's permissions."
    if status_code == 429:
        return "The Hub's rate limit was reached (HTTP 429). Try again later."
    hint = " Try again later." if status_code >= 500 else ""
    return f"The Hub responded with HTTP {status_code}.{hint}"


def _is_disk_full(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return True
    # hf_xet and datasets report it without an errno.
    return any(message in str(error) for message in ("No space left on device", "Not enough disk space"))


def _find_cause(error: BaseException, *error_types: type[BaseException]) -> BaseException | None:
    return next((cause for cause in _iterate_causes(error) if isinstance(cause, error_types)), None)


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and the chain of errors that led to it, including those that `datasets` suppresses."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
