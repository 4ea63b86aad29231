"""Errors that are shown as one message, never as a traceback."""

import difflib
from collections.abc import Iterable


class RidgelineError(Exception):
    """An error whose message gives the cause and the fix."""


class InputError(RidgelineError):
    """Invalid user input. Commands exit with status 2."""


def suggest_closest(word: str, candidates: Iterable[str]) -> str:
    """Return a hint with the candidate closest to `word`, or a list if none is close."""
    by_lowercase = {name.lower(): name for name in candidates}
    if nearest := difflib.get_close_matches(word.lower(), by_lowercase, n=1, cutoff=0.65):
        return f"Did you mean {by_lowercase[nearest[0]]!r}?"
    names = list(by_lowercase.values())
    return f"Use one of: {', '.join(names[:30])}{', ...' if names[30:] else '.'}"
