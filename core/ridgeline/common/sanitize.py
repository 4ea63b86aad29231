"""Sanitizing user text for terminals, documents and file names."""

import re


def escape_control_characters(text: str) -> str:
    """Return `text` as one line, with control characters replaced by their escape sequences."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def sanitize_file_name(text: str) -> str:
    """Return `text` as a single safe path component of at most 100 characters."""
    return re.sub(r"[^A-Za-z0-9=,+.-]+", "_", text)[:100].strip(".") or "_"
