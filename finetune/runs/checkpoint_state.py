"""The state.jsonl of a checkpoint, and the checksums that verify its files."""

import zlib
from pathlib import Path

from pydantic import BaseModel, ValidationError

from finetune.runs.checkpoint_files import STATE_FILE, get_shard_path
from finetune.runs.folder import EvaluationRecord

CHECKSUM_BLOCK_BYTES = 2**22


class CheckpointState(BaseModel):
    """A checkpoint's metadata. The field names are stored keys."""

    step: int
    lowered_budget: int | None  # the token budget, if an out-of-memory error has lowered it
    evaluations: list[EvaluationRecord]
    checksums: list[int]  # the CRC-32 of each shard file, by rank
    loss_scale: float | None = None  # set if an overflow has lowered it

    def serialize_with_checksum(self) -> str:
        """Return two lines of JSON: the state, and the CRC-32 of the first line."""
        text = self.model_dump_json(exclude_unset=True)
        return f"{text}\n{zlib.crc32(text.encode())}\n"


def read_verified_state(path: Path) -> CheckpointState | None:
    """Return the state of the checkpoint at `path`, or None if one of its files is missing or fails its checksum."""
    try:
        text = (path / STATE_FILE).read_text(encoding="utf-8")
        state = CheckpointState.model_validate_json(text.partition("\n")[0])
        checksums = [compute_checksum(get_shard_path(path, rank)) for rank in range(len(state.checksums))]
    except (FileNotFoundError, UnicodeError, ValidationError):
        return None
    return state if text == state.serialize_with_checksum() and checksums == state.checksums else None


def compute_checksum(path: Path) -> int:
    """Return the CRC-32 of the file at `path`."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(CHECKSUM_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum
