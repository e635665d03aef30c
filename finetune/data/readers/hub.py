"""Read a split of a Hub dataset."""

from pathlib import Path

from finetune.data.readers.columnar import read_dataset
from finetune.data.readers.table import Table
from finetune.errors import UserError
from finetune.hub import HUB_TIMEOUT_SECONDS, explain_hub_error
from finetune.recipe import HubSplit

CONNECTION_ATTEMPT_COUNT = 3
_PERMANENT_STATUS_CODES = (401, 403, 404)


def read_hub(source: HubSplit) -> Table:
    """Return the split `source` as a table. Raise `UserError`, naming the cause, if it cannot be loaded."""
    import datasets

    try:
        if not Path(source.hub).is_dir() and not _is_cached(source):
            _check_reachable(source)
        dataset = datasets.load_dataset(source.hub, source.config, split=source.split, revision=source.revision)
    except Exception as error:  # the HTTP client's errors share no base with those of datasets
        raise UserError(
            f"Cannot load {source}. {explain_hub_error(error) or error}\n"
            "To use local files, download its authors' files and pass their directory with --data-dir."
        ) from error
    return read_dataset(dataset, str(source))


def _is_cached(source: HubSplit) -> bool:
    """Return whether `datasets` can load `source` without the Hub."""
    import datasets

    *namespace, name = source.hub.split("/")
    directory_name = "___".join([*namespace, datasets.naming.camelcase_to_snakecase(name)])
    return Path(datasets.config.HF_DATASETS_CACHE, directory_name, source.config or "").is_dir()


def _check_reachable(source: HubSplit) -> None:
    """Raise the Hub client's error if no connection opens or the Hub rejects `source`.

    `datasets` retries connection errors for a long time. Transient failures (a rate limit, a server error, a read
    timeout, a dropped connection) are left to its retries.
    """
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import httpx

    for attempt in range(1, CONNECTION_ATTEMPT_COUNT + 1):
        try:
            HfApi().dataset_info(source.hub, revision=source.revision, timeout=HUB_TIMEOUT_SECONDS)
        except (httpx.ConnectError, httpx.ConnectTimeout):
            if attempt < CONNECTION_ATTEMPT_COUNT:
                continue
            raise
        except HfHubHTTPError as error:
            if error.response.status_code in _PERMANENT_STATUS_CODES:
                raise
        except httpx.TransportError:
            pass
        return
