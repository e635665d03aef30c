"""Exception types, and helpers that format error messages."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MAX_NAME_CHARACTERS = 60


class UserError(ValueError):
    """An invalid recipe, file, model or option. The CLI prints the message and exits with status 2."""


class Interrupted(KeyboardInterrupt):
    """Training received the signal `signal_number`, saved a checkpoint and stopped."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def find_closest_match(name: str, valid_names: Iterable[str]) -> str | None:
    """Return the valid name that is most similar to `name`, ignoring case, or None if none is similar."""
    names_by_casefold = {valid_name.casefold(): valid_name for valid_name in valid_names}
    matches = difflib.get_close_matches(name.casefold(), names_by_casefold, n=1)
    return names_by_casefold[matches[0]] if matches else None


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a "Did you mean" sentence with a leading space, or an empty string if no valid name is similar."""
    closest_match = find_closest_match(name, valid_names)
    return f" Did you mean '{closest_match}'?" if closest_match else ""


def format_names(names: Iterable[object], max_count: int = 20) -> str:
    """Join the first `max_count` names, quoted and truncated, followed by the number of omitted names."""
    quoted_names = [repr(str(name)[:MAX_NAME_CHARACTERS]) for name in names]
    omitted_count = len(quoted_names) - max_count
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(quoted_names[:max_count]) + suffix


class ErrorCollector:
    """Accumulates error messages, so that they are raised together as one `UserError`."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, message: str) -> None:
        """Record `message`, unless it is a duplicate."""
        if message not in self.messages:
            self.messages.append(message)

    @contextmanager
    def collect(self) -> Iterator[None]:
        """Suppress a `UserError` raised in the context, and record its message."""
        try:
            yield
        except UserError as error:
            self.add(str(error))

    def raise_if_any(self) -> None:
        """Raise `UserError` with one recorded message per line, if there are any."""
        if self.messages:
            raise UserError("\n".join(self.messages))
