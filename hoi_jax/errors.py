"""The ways in which a command ends early, and help with wording them."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Its message names the file or key and the cause. The command line prints it without a traceback."""


class Stopped(Exception):
    """Training was asked to stop, and has saved."""


def choices(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about a name that is not among `known`."""
    names = sorted(known)
    if close := difflib.get_close_matches(wrong, names, n=1, cutoff=0.7):
        return f"did you mean {close[0]!r}?"
    return f"choose from: {some(names, 20) or '(none)'}"


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest
