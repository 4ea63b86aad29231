"""Random command sequences, checked against an independent model of what a result is.

Set RIDGELINE_TEST_SEQUENCES to search more sequences than the default.
"""

import copy
import itertools
import os
import shutil
import signal
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import hypothesis
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from integrity.project import SETTINGS, write_project
from ridgeline import api
from ridgeline.errors import InputError
from ridgeline.results.tables import make_result_tables
from ridgeline.runs.code_snapshot import get_process_options
from ridgeline.runs.jsonl import read_rows
from ridgeline.runs.run import list_runs, read_run
from ridgeline.scheduler import deletion, run_control

SEQUENCE_COUNT = int(os.environ.get("RIDGELINE_TEST_SEQUENCES", 6))
SIGNALS = {"finished": 0, "paused": signal.SIGTERM, "killed": signal.SIGKILL}
INDICES = st.integers(0, 5)
END_STATES = st.sampled_from(["finished", "paused", "finished", "killed", "queued"])


def remove_repeats(values):
    return tuple(value for value, _ in itertools.groupby(values))


@dataclass
class RunModel:
    seed: int
    price: int
    budget: int
    state: str = "queued"
    history: list = field(default_factory=list)
    """The price and the budget of each checkpointed step."""
    results: list = field(default_factory=list)
    """The identity of each finished budget."""
    metrics: bytes = b""
    """The metrics file at the latest checkpoint."""
    has_weights: bool = False
    can_resume: bool = True

    def get_identity(self):
        """The prices, the step at which each earlier budget ended, and the current budget."""
        prices = remove_repeats([*(price for price, _ in self.history), self.price])
        last_steps = {budget: step for step, (_, budget) in enumerate(self.history, 1)}
        last_steps.pop(self.budget, None)
        return prices, tuple(last_steps.items()), self.budget


class RunsMachine(stateful.RuleBasedStateMachine):
    def __init__(self, forks, monkeypatch, parent_directory):
        super().__init__()
        self.directory = Path(tempfile.mkdtemp(dir=parent_directory))
        monkeypatch.chdir(self.directory)
        monkeypatch.setenv("XDG_STATE_HOME", str(self.directory / "state"))
        self.forks, self.root = forks, self.directory / "runs"
        self.models = {}
        self.copy_numbers = itertools.count()
        self.edit_source(1)

    def list_ids(self, *states):
        return [name for name, model in self.models.items() if model.state in states]

    def choose_run(self, index, *states):
        names = self.list_ids(*states)
        name = names[-1 - index % len(names)]
        return read_run(self.root / name), self.models[name]

    def execute_worker(self, name, end_state):
        model = self.models[name]
        if end_state == "queued":
            return
        if model.budget - len(model.history) <= 8:  # the signal would arrive in the last update
            end_state = "finished"
        run = self.forks.execute_worker(self.root / name, SIGNALS[end_state])
        model.state = end_state
        if end_state != "killed":
            step_count = 8 if end_state == "paused" else model.budget - len(model.history)
            model.history += [(model.price, model.budget)] * step_count
            assert run.directory.metrics_file.read_bytes().startswith(model.metrics)
            model.metrics, model.has_weights = run.directory.metrics_file.read_bytes(), True
        if end_state == "finished":
            model.results.append(model.get_identity())

    @stateful.initialize(end_state=END_STATES)
    def launch_first_run(self, end_state):
        self.launch_run(0, 32, end_state)

    @stateful.rule(price=st.sampled_from([100, 7, 1]))
    def edit_source(self, price):
        write_project(self.directory, price)
        self.price = price

    @stateful.rule(seed=st.integers(0, 2), budget=st.sampled_from([32, 64]), end_state=END_STATES)
    def launch_run(self, seed, budget, end_state):
        planned = RunModel(seed, self.price, budget)
        identity = planned.get_identity()
        matches = {
            name: model
            for name, model in self.models.items()
            if model.seed == seed and identity in (model.get_identity(), *model.results)
        }
        try:
            changes = SETTINGS | {"steps": budget}
            (run,) = api.launch("a3c", changes=changes, seeds=[seed], runs=self.root)
        except InputError:
            assert any(not model.can_resume for model in matches.values())
            return
        assert run.id in matches if matches else run.id not in self.models
        model = self.models.setdefault(run.id, planned)
        if identity not in model.results:
            model.state = "queued"
            self.execute_worker(run.id, end_state)

    @stateful.precondition(lambda self: self.list_ids("queued"))
    @stateful.rule(index=INDICES, end_state=END_STATES)
    def start_queued_run(self, index, end_state):
        self.execute_worker(self.choose_run(index, "queued")[0].id, end_state)

    @stateful.precondition(lambda self: self.list_ids("queued"))
    @stateful.rule(index=INDICES)
    def pause_queued_run(self, index):
        run, model = self.choose_run(index, "queued")
        run_control.pause_runs([run])
        model.state = "paused"

    @stateful.precondition(lambda self: self.list_ids(*SIGNALS))
    @stateful.rule(index=INDICES, extend=st.booleans(), latest=st.booleans(), end_state=END_STATES)
    def resume_run(self, index, extend, latest, end_state):
        run, model = self.choose_run(index, *SIGNALS)
        budget = model.budget + 32 * (extend or model.state == "finished")
        if not model.can_resume:
            with pytest.raises(InputError, match=r"pruned|missing"):
                run_control.resume_runs([run], {"steps": budget}, latest_code=latest)
            return
        run_control.resume_runs([run], {"steps": budget}, latest_code=latest)
        model.state, model.budget = "queued", budget
        model.price = self.price if latest else model.price
        self.execute_worker(run.id, end_state)

    @stateful.precondition(lambda self: self.list_ids("finished", "paused"))
    @stateful.rule(index=INDICES, changes=st.sampled_from([{}, {"seed": 9}, {"eval.episodes": 1}]))
    def evaluate_run(self, index, changes):
        run, model = self.choose_run(index, "finished", "paused")
        function, options = "ridgeline.inference.evaluation:evaluate_run", get_process_options(run)
        arguments = {"path": str(run.directory.path), "changes": changes, "name": "", "source": ""}
        if model.has_weights:
            evaluation = self.forks.call_function(function, options, **arguments)
            assert (evaluation["score"], evaluation["step"]) == (model.price, len(model.history))
        else:
            with pytest.raises(InputError, match="checkpoint"):
                self.forks.call_function(function, options, **arguments)

    @stateful.precondition(lambda self: self.list_ids("finished"))
    @stateful.rule(index=INDICES)
    def prune_run(self, index):
        run, model = self.choose_run(index, "finished")
        deletion.prune_runs([run])
        model.can_resume = False

    @stateful.precondition(lambda self: self.list_ids(*SIGNALS))
    @stateful.rule(index=INDICES, omit_checkpoints=st.booleans())
    def copy_run(self, index, omit_checkpoints):
        run, model = self.choose_run(index, *SIGNALS)
        name = f"copy-{next(self.copy_numbers)}"
        ignore = shutil.ignore_patterns("checkpoints") if omit_checkpoints else None
        shutil.copytree(run.directory.path, self.root / name, ignore=ignore)
        self.models[name] = model = copy.deepcopy(model)
        if omit_checkpoints and model.history:
            model.has_weights = model.can_resume = False
            self.resume_run(0, extend=False, latest=False, end_state="finished")  # the copy

    @stateful.precondition(lambda self: len(self.list_ids(*SIGNALS)) > 1)
    @stateful.rule(index=INDICES, by_state=st.booleans())
    def remove_runs(self, index, by_state):
        run, model = self.choose_run(index, *SIGNALS)
        selector, names = run.id, [run.id]
        if by_state and model.state != "finished":
            selector = f"state={model.state}"
            names = [name for name in self.list_ids(model.state) if not self.models[name].results]
        selected = api.find(selector, runs=self.root)
        deletion.delete_runs(deletion.exclude_unnamed_results(selected, [selector]).runs)
        for name in names:
            del self.models[name]

    @stateful.invariant()
    def check_code_is_frozen(self):
        for name, model in self.models.items():
            rows = read_rows(self.root / name / "episodes.jsonl", dict)
            assert [row["score"] for row in rows] == [price for price, _ in model.history]

    @stateful.invariant()
    def check_groups_have_one_identity(self):
        seeds_by_identity = defaultdict(set)
        for model in self.models.values():
            for identity in model.results:
                seeds_by_identity[identity].add(model.seed)
        actual = {}
        for group in (
            g for table in make_result_tables(list_runs(self.root)) for g in table.groups
        ):
            identities = {
                identity
                for run, result in group.results
                for identity in self.models[run.id].results
                if identity[-1] == result.step
            }
            assert len(identities) <= 1 and not identities & actual.keys()
            actual |= dict.fromkeys(identities, sorted(run.seed for run, _ in group.results))
        assert actual == {identity: sorted(seeds) for identity, seeds in seeds_by_identity.items()}

    @stateful.invariant()
    def check_results_are_immutable(self):
        for name, model in self.models.items():
            actual = [(r.step, r.score, r.episodes) for r in read_run(self.root / name).results]
            assert actual == [(budget, prices[-1], 10) for prices, _, budget in model.results]

    @stateful.invariant()
    def check_nothing_is_lost(self):
        runs = list_runs(self.root)
        assert {run.id: run.state for run in runs} == {k: m.state for k, m in self.models.items()}
        for run in runs:
            assert all(path.exists() for path in run.directory.list_input_paths(run.metadata))
            if expected := self.models[run.id].metrics:
                assert run.directory.metrics_file.read_bytes().startswith(expected)


@pytest.mark.timeout(240 + 10 * SEQUENCE_COUNT)
def test_command_sequences_keep_the_four_rules(forks, monkeypatch, tmp_path):
    settings = hypothesis.settings(
        max_examples=SEQUENCE_COUNT,
        stateful_step_count=25,
        phases=[hypothesis.Phase.generate],  # shrinking would replay hundreds of workers
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    stateful.run_state_machine_as_test(
        lambda: RunsMachine(forks, monkeypatch, tmp_path), settings=settings
    )
