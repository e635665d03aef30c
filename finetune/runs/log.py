"""Reads log.jsonl, which has one line of metrics per training step."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune.runs.folder import LOG_FILE


def read_log(run_directory: Path) -> list[dict[str, Any]]:
    """Return the step records of a run, skipping any line that a crash truncated. A missing log has none."""
    records = []
    with suppress(FileNotFoundError):
        for line in (run_directory / LOG_FILE).read_bytes().splitlines():
            with suppress(ValueError):
                records.append(json.loads(line))
    return records
