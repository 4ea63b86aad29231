"""An experiment's identity: all that changes what a run learns.

That is its settings, its user's source, its initial weights, its worker count and the schedule that
it followed. `results.groups` adds the dataset, which is known only once a run has started.
"""

import itertools
from collections.abc import Iterable
from typing import Any

from ridgeline.runs.records import Revision, RunMetadata
from ridgeline.settings.keys import FlatSettings
from ridgeline.settings.schema import get_agent_settings_type

SOURCE_KEY = "source"
"""The hash of the user's source; `old>new` after `resume --latest-code`."""
EXTENDED_FROM_KEY = "extended_from"
"""The budgets that the schedule followed earlier; `BUDGET@STEP` for one that was not reached."""
WORKERS_KEY = "agent.workers"


def get_identity(metadata: RunMetadata, settings: FlatSettings) -> FlatSettings:
    """`settings`, execution settings included, with the rest of the identity as further keys."""
    identity, revisions = dict(settings), metadata.revisions
    if weights := metadata.initial_weights:
        suffix = f":{weights.hash[:8]}" if weights.hash else ""
        identity["start_from"] = f"{weights.public_name}@{weights.step}{suffix}"
    sources = (*(revision.source for revision in revisions), metadata.source_hash)
    if source := _join_changes(h[:8] for source in sources for h in source.split(">") if h):
        identity[SOURCE_KEY] = source
    if any(revision.workers != settings.get(WORKERS_KEY) for revision in revisions):
        identity[WORKERS_KEY] = _join_changes(
            [*(r.workers for r in revisions), settings.get(WORKERS_KEY)]
        )
    budgets = _list_earlier_budgets(revisions, settings["steps"]) if revisions else []
    if budgets and get_agent_settings_type(settings).depends_on_budget(settings):
        identity[EXTENDED_FROM_KEY] = ">".join(budgets)
    return identity


def _join_changes(values: Iterable[Any]) -> str:
    return ">".join(str(value) for value, _ in itertools.groupby(values))


def _list_earlier_budgets(revisions: tuple[Revision, ...], current_budget: int) -> list[str]:
    spans: list[tuple[int, int]] = []  # a budget, and the last step taken under it
    for revision in revisions:
        if revision.until_step > (spans[-1][1] if spans else 0):
            if spans and spans[-1][0] == revision.steps:
                spans.pop()
            spans.append((revision.steps, revision.until_step))
    if spans and spans[-1][0] == current_budget:
        spans.pop()
    return [str(budget) if step == budget else f"{budget}@{step}" for budget, step in spans]
