"""Matching the runs of a launch to stored runs with the same identity and seed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from ridgeline.common.source_files import format_file_names, read_archive
from ridgeline.errors import InputError
from ridgeline.runs.identity import SOURCE_KEY, WORKERS_KEY, get_identity
from ridgeline.runs.inputs import RunInputs
from ridgeline.runs.records import RunMetadata
from ridgeline.runs.run import Run, format_run_ids
from ridgeline.scheduler.resource_estimates import resolve_worker_count
from ridgeline.settings.keys import is_execution_setting, to_flat_settings
from ridgeline.settings.schema import Settings, get_user_modules
from ridgeline.settings.sweeps import RunSpec


class RunMatch(NamedTuple):
    run: Run
    is_finished: bool
    """Whether it has a result at the requested budget. It may have been extended since."""


class _RunKey(NamedTuple):
    """An identity and a seed, split into the fields that are compared separately."""

    settings: bytes
    source_hash: str
    initial_weights: str
    workers: int | str
    seed: int

    @property
    def group(self) -> tuple[bytes, bool]:
        """Equal for the runs of one command line, even if the source or the weights changed."""
        return self.settings, bool(self.initial_weights)


class StoredExperiments:
    """The runs of a runs directory, indexed by identity."""

    def __init__(self, runs: Sequence[Run], inputs: RunInputs) -> None:
        self._inputs = inputs
        self._unreadable_runs = [run for run in runs if run.read_error]
        self._groups: dict[tuple[bytes, bool], list[tuple[_RunKey, RunMatch]]] = defaultdict(list)
        """Each group is ordered oldest first."""
        for run in runs:
            for stage in run.split_by_budget():
                try:
                    key = _make_run_key(stage.metadata, stage.parse_settings())
                except InputError:
                    continue
                self._groups[key.group].append((key, RunMatch(run, stage.state == "finished")))

    def reuse_worker_counts(self, specs: Sequence[RunSpec]) -> list[RunSpec]:
        """Replace an automatic worker count with that of the experiment's stored seeds.

        Specs without stored seeds get the first such count, so that the launch stays comparable.
        """
        if not self._groups:
            return list(specs)
        counts_by_group = {
            group: key.workers
            for group, members in self._groups.items()
            for key, _ in members
            if isinstance(key.workers, int)
        }
        counts = [counts_by_group.get(self._make_spec_key(spec).group, 0) for spec in specs]
        if not (default_count := next(filter(None, counts), 0)):
            return list(specs)
        return [
            replace(
                spec,
                settings=resolve_worker_count(
                    spec.settings, count or default_count, on_slurm=False
                ),
            )
            for spec, count in zip(specs, counts, strict=True)
        ]

    def match_runs(self, specs: Sequence[RunSpec]) -> list[RunMatch | None]:
        """The newest stored run of each spec.

        A run matches at most once, so a sweep over an execution setting gets a run per value.
        """
        matches = dict(member for members in self._groups.values() for member in members)
        return [matches.pop(self._make_spec_key(spec), None) if matches else None for spec in specs]

    def describe_differences(self, specs: Sequence[RunSpec]) -> list[str]:
        """Notes on why new runs are another experiment than stored runs with equal settings."""
        notes = []
        if specs and self._unreadable_runs:
            run_ids = format_run_ids(self._unreadable_runs)
            notes.append(f"Unreadable, so not matched to this launch: {run_ids}.")
        if not self._groups:
            return notes
        specs_by_key = {self._make_spec_key(spec)._replace(seed=0): spec for spec in specs}
        runs_by_cause: dict[str, Run] = {}
        for key, spec in specs_by_key.items():
            members = self._groups.get(key.group, [])
            inputs = {(other.source_hash, other.initial_weights) for other, _ in members}
            if not members or (key.source_hash, key.initial_weights) in inputs:
                continue
            newest_key, (run, _) = members[-1]
            if newest_key.source_hash != key.source_hash:
                runs_by_cause.setdefault(self._describe_edits(run, spec), run)
            if newest_key.initial_weights != key.initial_weights:
                runs_by_cause.setdefault("the weights of start_from differ", run)
        notes += [f"A new experiment: {cause} from {r.id}." for cause, r in runs_by_cause.items()]
        return notes

    def _describe_edits(self, run: Run, spec: RunSpec) -> str:
        source_hash = run.metadata.source_hash
        snapshot = read_archive(run.directory.get_archive_path(source_hash), source_hash)
        current = self._inputs.get_user_source(get_user_modules(spec.settings)).archive
        names = snapshot.list_differences(current) if snapshot else []
        return f"{format_file_names(names) or 'the source'} differ{'s' * (len(names) < 2)}"

    def _make_spec_key(self, spec: RunSpec) -> _RunKey:
        return _make_run_key(self._inputs.make_metadata(spec), spec.settings)


def _make_run_key(metadata: RunMetadata, settings: Settings) -> _RunKey:
    identity = get_identity(metadata, to_flat_settings(settings))
    initial_weights = identity.pop("start_from")
    if metadata.initial_weights and metadata.initial_weights.hash:
        initial_weights = metadata.initial_weights.hash
    source_hash, seed = identity.pop(SOURCE_KEY, ""), identity.pop("seed")
    if not isinstance(workers := identity.pop(WORKERS_KEY, None), int):
        workers = str(workers)
    remaining = {key: value for key, value in identity.items() if not is_execution_setting(key)}
    return _RunKey(msgspec.json.encode(remaining), source_hash, initial_weights, workers, seed)
