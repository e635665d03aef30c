"""Find the validation and test files that belong to a training file, by their names."""

import re
from pathlib import Path

from finetune.data.readers.files import IGNORED_PREFIXES, TABLE_SUFFIXES, UNSUPPORTED_SUFFIXES, get_format_suffix
from finetune.data.readers.split_names import SPLIT_WORDS, get_split_name
from finetune.errors import UserError, format_names

_QUALIFIER_WORDS = frozenset(["annotated", "gold", "labeled", "labelled", "labels", "label", "with", "data", "set"])


def find_training_source(path: Path) -> Path:
    """Return the training file or subdirectory if `path` is a directory of splits, and otherwise `path`.

    A directory that only wraps another, as an extracted archive does, resolves to that one.

    Raises:
        UserError: If the directory has other splits and several training sources.
    """
    if not path.is_dir():
        return path
    children = sorted(child for child in path.iterdir() if not child.name.startswith(IGNORED_PREFIXES))
    if len(children) == 1 and children[0].is_dir() and not children[0].is_symlink():
        return find_training_source(children[0])
    sources = [child for child in children if child.is_dir() or get_format_suffix(child) in TABLE_SUFFIXES]
    training_sources = [source for source in sources if _get_split_words(source, "train")]
    other_names = [
        source.name
        for source in sources
        if source not in training_sources and any(map(get_split_name, _get_name_words(source)))
    ]
    if not (training_sources and other_names):
        return path
    if len(training_sources) > 1:
        raise UserError(
            f"{path} has several training sources as well as other splits ({format_names(other_names, 3)}). "
            f"Specify one, such as {training_sources[0]}, or move each split's files into a subdirectory."
        )
    return training_sources[0]


def list_sibling_candidates(train_path: Path, split: str) -> list[Path]:
    """Return the paths that may contain `split`, the most likely first.

    A candidate's name differs from that of `train_path` in its split word, its suffix and qualifiers such as
    `annotated`. If only the parent directory is named after the split, the parent's siblings are searched.
    """
    train_path = train_path.absolute()
    if not _get_split_words(train_path, "train"):
        parent = train_path.parent
        directories = list_sibling_candidates(parent, split) if _get_split_words(parent, "train") else []
        return [directory / train_path.name for directory in directories if (directory / train_path.name).exists()]
    candidates = [
        path
        for path in sorted(train_path.parent.iterdir())
        if path.is_dir() == train_path.is_dir()
        and _has_readable_suffix(path, train_path)
        and _get_split_words(path, split)
        and _get_base_words(path, split) == _get_base_words(train_path, "train")
    ]

    def get_rank(path: Path) -> tuple[int, bool, int]:
        word_rank = SPLIT_WORDS[split].index(_get_split_words(path, split)[0])
        return word_rank, path.suffix != train_path.suffix, len(path.name)

    return sorted(candidates, key=get_rank)


def _get_name_words(path: Path) -> list[str]:
    name = path.name.removesuffix(".gz")
    name = Path(name).stem if Path(name).suffix.lower() in TABLE_SUFFIXES else name
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()
    name = re.sub(r"(train(?:ing)?|test|dev|val)(data|set)\b", r"\1 \2", name)
    return re.findall(r"[^\W\d_]+|\d+", name)


def _get_split_words(path: Path, split: str) -> list[str]:
    return [word for word in _get_name_words(path) if word in SPLIT_WORDS[split]]


def _get_base_words(path: Path, split: str) -> list[str]:
    return [word for word in _get_name_words(path) if word not in SPLIT_WORDS[split] and word not in _QUALIFIER_WORDS]


def _has_readable_suffix(path: Path, train_path: Path) -> bool:
    return path.suffix.lower() not in UNSUPPORTED_SUFFIXES and path != train_path
