"""Removing credentials, paths and machine details from what may be shared.

A redacted value ends in a hash of the original, so that different experiments stay different.
"""

import contextlib
import dataclasses
import functools
import hashlib
import hmac
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from ridgeline.common.atomic_io import write_atomically
from ridgeline.common.paths import get_state_directory
from ridgeline.runs.records import Evaluation, RunMetadata, RunStatus
from ridgeline.runs.run import Run
from ridgeline.settings.keys import (
    FlatSettings,
    NestedSettings,
    flatten_settings,
    is_execution_setting,
    nest_settings,
)

_CREDENTIAL_KEY = re.compile(
    r"passw(or)?d|passphrase|secret|credential|webhook|cookie"
    r"|(api|access|private|ssh|wandb|openai|license|licence|account|client|service)[_-]?key"
    r"|(^|[._-])(key|token|auth|authorization|bearer|pwd|pass|dsn)($|[._-])|token$",
    re.IGNORECASE,
)
_NUMERIC_CREDENTIAL_KEY = re.compile(r"passw(or)?d|api[_-]?key", re.IGNORECASE)
_CREDENTIAL_VALUE = re.compile(
    r"\b(sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|wandb_v1_|AKIA|AIza|eyJ)[\w-]{12,}"
    r"|\b[0-9a-f]{40}\b|-----BEGIN |\bBearer \S|://[^/\s]*@|://\S*\?"
    r"|(?i:(key|token|secret|password)[\"']?\s*[=:]\s*\S)"
)
_ABSOLUTE_PATH = re.compile(r"(^|[\s=:,;\"'(\[])(/\S|~|\$\{?\w+\}?/|\.\./|[A-Za-z]:\\)")
_REDACTED = re.compile(r"redacted-[0-9a-f]{8}")
_PROCESS_KEY = os.urandom(32)


def redact_values(values: Mapping[str, Any]) -> FlatSettings:
    """Redact credentials and absolute paths in `values`, which has dotted keys."""
    return {key: _redact_value(key, value, all_paths=False) for key, value in values.items()}


def redact_run(run: Run) -> Run:
    """Return `run` without credentials, paths, host, process id, message and execution settings."""
    status = run.status
    return dataclasses.replace(
        run,
        metadata=_redact_metadata(run.metadata),
        settings=_redact_settings(run.settings),
        status=RunStatus(
            run.state,
            step=status.step,
            score=status.score,
            score_curve=status.score_curve,
            checkpoint=status.checkpoint,
        ),
        results=tuple(map(_redact_evaluation, run.results)),
        read_error=run.read_error and f"{run.id} cannot be read.",
    )


def _redact_metadata(metadata: RunMetadata) -> RunMetadata:
    weights = metadata.initial_weights
    return replace(
        metadata,
        user_snapshot=None,
        engine_snapshot=None,
        initial_weights=weights and replace(weights, run=weights.public_name),
    )


def _redact_settings(settings: NestedSettings) -> NestedSettings:
    kept = (
        (key, value)
        for key, value in flatten_settings(settings).items()
        if not is_execution_setting(key)
    )
    return nest_settings({key: _redact_value(key, value, all_paths=True) for key, value in kept})


def _redact_evaluation(evaluation: Evaluation) -> Evaluation:
    return replace(evaluation, settings=_redact_settings(evaluation.settings))


def _redact_value(key: str, value: Any, *, all_paths: bool) -> Any:
    """With `all_paths`, any string that contains a slash is treated as a path."""
    if isinstance(value, list):
        return [_redact_value(key, item, all_paths=all_paths) for item in value]
    if isinstance(value, dict):
        return {k: _redact_value(f"{key}.{k}", v, all_paths=all_paths) for k, v in value.items()}
    if type(value) is int and _is_numeric_credential(key):
        value = str(value)
    if not isinstance(value, str) or not (kind := _classify_text(key, value, all_paths)):
        return value
    if kind == "credential":
        return f"redacted-{hmac.digest(_get_hash_key(), value.encode(), 'sha256').hex()[:8]}"
    return f"path-{hashlib.sha256(str(Path(value)).encode()).hexdigest()[:6]}"


@functools.cache
def _is_numeric_credential(key: str) -> bool:
    return bool(_NUMERIC_CREDENTIAL_KEY.search(key))


@functools.lru_cache(4096)  # the runs of a study repeat the same values
def _classify_text(key: str, value: str, all_paths: bool) -> Literal["credential", "path", None]:
    if not value or _REDACTED.fullmatch(value):
        return None
    if _CREDENTIAL_KEY.search(key) or _CREDENTIAL_VALUE.search(value):
        return "credential"
    if key != "env.id" and (_ABSOLUTE_PATH.search(value) or (all_paths and "/" in value)):
        return "path"
    return None


def _get_hash_key() -> bytes:
    """Return the user's secret HMAC key, which prevents guessing a credential from its hash."""
    path = get_state_directory() / "redaction.key"
    with contextlib.suppress(OSError):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, _PROCESS_KEY, mode=0o600)
        return path.read_bytes()
    return _PROCESS_KEY  # a read-only home directory must not prevent viewing results
