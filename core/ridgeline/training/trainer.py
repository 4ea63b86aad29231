"""The training loop of every agent: advance, log, evaluate, checkpoint."""

import contextlib
import importlib.metadata
import logging
import platform
import time
from pathlib import Path
from typing import Any

import torch

from ridgeline.agents.base import Agent, Context, Progress, Work
from ridgeline.agents.factory import load_agent_weights, make_agent, save_agent
from ridgeline.data.store import Dataset
from ridgeline.envs.base import EnvUnavailableError, register_wait_callback
from ridgeline.errors import InputError
from ridgeline.inference.evaluation import (
    EpisodeCollector,
    load_latest_weights,
    load_weights,
    play_episodes,
    store_evaluation,
)
from ridgeline.inference.recording import prepare_demonstrations
from ridgeline.runs.code_snapshot import hash_training_code, read_engine_source
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.inputs import read_initial_weights
from ridgeline.runs.jsonl import append_rows
from ridgeline.runs.lease import Heartbeat, Lease, get_hostname
from ridgeline.runs.records import FINAL_EVALUATION, Attempt
from ridgeline.runs.run import Run
from ridgeline.training.checkpoints import CheckpointManager, read_training_state, read_weights
from ridgeline.training.metric_logger import MetricLogger, ThroughputMeter
from ridgeline.training.worker_pool import WorkerPool

log = logging.getLogger(__name__)

FIRST_CHECKPOINT_SECONDS = 15.0
"""The interval starts short and triples, so that a new run can be watched and evaluated."""

_LIBRARIES = ("ridgeline", "torch", "numpy", "numba", "gymnasium", "ale-py")


class Trainer:
    """One attempt at a run, from its latest checkpoint until it finishes or gets a request."""

    agent: Agent

    def __init__(self, lease: Lease, heartbeat: Heartbeat, run: Run, device: torch.device) -> None:
        settings, self.metadata, self.result = run.parse_settings(), run.metadata, run.result
        self.lease, self.heartbeat, self.settings, self.device = lease, heartbeat, settings, device
        self.checkpoints = CheckpointManager(lease)
        self.metric_logger = MetricLogger(lease)
        self.dataset_hash = ""
        self.next_evaluation_step = settings.eval.every
        self.checkpoint_interval = min(FIRST_CHECKPOINT_SECONDS, settings.checkpoint.seconds)
        self.last_checkpoint_time = time.monotonic()
        self.has_unsaved_progress = False
        self.phase = ""
        self.throughput_meters: dict[str, ThroughputMeter] = {}

    def run(self) -> bool:
        """Whether the run finished."""
        try:
            with register_wait_callback(self._handle_env_wait):
                return self._run_training() and self._run_final_evaluation()
        except EnvUnavailableError:
            if not self.heartbeat.request:
                raise
            return False

    def _handle_env_wait(self, reason: str) -> None:
        if self.heartbeat.request:
            self.heartbeat.set_fields(message="")
            raise EnvUnavailableError(reason)
        self.heartbeat.set_fields(message=reason)

    def _run_training(self) -> bool:
        dataset = self._prepare_dataset()
        if self.heartbeat.request:
            return False
        self.dataset_hash = dataset.hash if dataset else ""
        worker_pool = WorkerPool()
        try:
            self.agent = make_agent(self.settings, Context(self.device, worker_pool.spawn, dataset))
            with contextlib.closing(self.agent):
                self._restore_state()
                self._record_attempt()
                try:
                    trained = self._run_training_loop()
                    self._flush_and_save()
                except EnvUnavailableError:
                    self._save_checkpoint()  # without the pending work, which may be blocked too
                    raise
        finally:
            worker_pool.terminate()
        return trained

    def _prepare_dataset(self) -> Dataset | None:
        """The dataset that the settings request, which may first have to be recorded."""
        latest = self.checkpoints.latest
        dataset_hash = latest.manifest.dataset_hash if latest else ""
        recording = prepare_demonstrations(
            self.settings, self.lease.directory.path.parent, dataset_hash
        )
        with contextlib.closing(recording):
            while not self.heartbeat.request:
                try:
                    self._report_phase("recording", next(recording))
                except StopIteration as recorded:
                    dataset: Dataset | None = recorded.value
                    return dataset
        return None

    def _restore_state(self) -> None:
        if latest := self.checkpoints.latest:
            if latest.manifest.dataset_hash != self.dataset_hash:
                raise InputError(
                    f"This run learned from a dataset with hash {latest.manifest.dataset_hash}, "
                    f"and the one of that name now has {self.dataset_hash}. Restore the original."
                )
            state = read_training_state(latest)
            load_agent_weights(self.agent, read_weights(latest))
            self.agent.load(state["agent"], self.checkpoints.read_replay(latest))
            self.metric_logger = MetricLogger(self.lease, state["loop"]["journal"])
            self.next_evaluation_step = state["loop"]["next_test"]
            log.info(
                "Resuming from checkpoint %s, step %d.", latest.path.name, self.metric_logger.step
            )
        elif (weights := self.metadata.initial_weights) and weights.hash:
            load_weights(
                self.agent, read_initial_weights(self.lease.directory, weights), weights.run
            )
            log.info("Starting from the weights of %s at its step %d.", weights.run, weights.step)
        elif self.settings.start_from:  # format 1 did not pin the weights
            source = RunDirectory(Path(self.settings.start_from))
            step = load_latest_weights(self.agent, source)
            log.info("Starting from the weights of %s at its step %d.", source.id, step)
        self.checkpoints.truncate_logs()
        self.heartbeat.set_fields(
            step=self.metric_logger.step, **self.metric_logger.get_score_fields()
        )

    def _record_attempt(self) -> None:
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        on_gpu = self.device.type == "cuda"
        attempt = Attempt(
            time=time.time(),
            step=self.metric_logger.step,
            host=get_hostname(),
            device=f"{self.device} {torch.cuda.get_device_name(self.device)}" if on_gpu else "cpu",
            code_hash=hash_training_code(read_engine_source()),
            versions={"python": platform.python_version()} | versions,
            dataset_hash=self.dataset_hash,
            source_hash=self.metadata.source_hash,
        )
        with self.lease.lock():
            append_rows(self.lease.directory.attempts_file, [attempt])

    def _run_training_loop(self) -> bool:
        """Advance the agent to its budget. False if a pause or stop request came first."""
        while not self.heartbeat.request:
            progress = self.agent.advance()
            self._record_progress(progress)
            if progress.finished:
                return True
            if progress.work:
                self.next_evaluation_step = 0  # evaluate as soon as this phase ends
            elif self._is_evaluation_due():
                self._run_periodic_evaluation()
            if self.metric_logger.is_row_due:
                self.metric_logger.write_row()
                self.heartbeat.set_fields(**self.metric_logger.get_score_fields())
            if time.monotonic() - self.last_checkpoint_time >= self.checkpoint_interval:
                self._flush_and_save()
                self.checkpoint_interval = min(
                    3 * self.checkpoint_interval, self.settings.checkpoint.seconds
                )
        return False

    def _record_progress(self, progress: Progress) -> None:
        self.has_unsaved_progress = True
        self.metric_logger.add_progress(progress)
        self._report_phase(
            progress.phase, progress.work, step=progress.step, message=progress.notice
        )

    def _report_phase(self, phase: str, work: Work | None, **fields: Any) -> None:
        if phase != self.phase:
            log.info("Step %d: %s.", self.metric_logger.step, phase)
            self.phase = phase
        done, total = work or (self.metric_logger.step, self.settings.steps)
        meter = self.throughput_meters.setdefault(phase, ThroughputMeter())
        meter.record_progress(done)
        self.heartbeat.set_fields(
            phase=phase,
            phase_progress=done / max(total, 1) if work else None,
            steps_per_second=None if work else meter.rate,
            remaining_seconds=meter.estimate_remaining_seconds(total - done),
            **fields,
        )

    def _flush_and_save(self) -> None:
        if progress := self.agent.flush_pending_work():
            self._record_progress(progress)
        self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        if not self.has_unsaved_progress:
            return
        self.metric_logger.write_row()
        state = {"journal": self.metric_logger.save(), "next_test": self.next_evaluation_step}
        self.checkpoints.write_checkpoint(
            self.metric_logger.step, save_agent(self.agent), state, self.dataset_hash
        )
        self.heartbeat.set_fields(**self.metric_logger.get_score_fields())
        log.info("Step %d: checkpoint taken.", self.metric_logger.step)
        self.last_checkpoint_time, self.has_unsaved_progress = time.monotonic(), False

    def _is_evaluation_due(self) -> bool:
        return self.settings.eval.every > 0 and self.metric_logger.step >= self.next_evaluation_step

    def _run_periodic_evaluation(self) -> None:
        if collector := self._collect_episodes("testing", self.settings.eval.interim_episodes):
            means = collector.compute_means()
            names = means.keys() & {"score", "success_rate"}
            self.metric_logger.add_means({f"test_{name}": means[name] for name in sorted(names)})
            self.metric_logger.write_row()
            every = self.settings.eval.every
            self.next_evaluation_step = (self.metric_logger.step // every + 1) * every

    def _run_final_evaluation(self) -> bool:
        if self.result and self.result.step == self.metric_logger.step:
            return True  # a result is never replaced
        if not (collector := self._collect_episodes("evaluating", self.settings.eval.episodes)):
            return False
        with self.lease.lock():
            result = store_evaluation(
                self.lease.directory,
                self.settings,
                self.metric_logger.step,
                collector,
                name=FINAL_EVALUATION,
                revision=len(self.metadata.revisions),
                source=self.metadata.source_hash,
            )
        log.info("Mean score %.4g over %d evaluation episodes.", result.score, result.episodes)
        return True

    def _collect_episodes(self, phase: str, episode_count: int) -> EpisodeCollector | None:
        """None if a pause or stop request came first."""
        collector = EpisodeCollector()
        self.throughput_meters[phase] = ThroughputMeter()
        self._report_phase(phase, Work(0, episode_count))
        with contextlib.closing(
            play_episodes(
                self.agent, self.settings, episode_count, max_steps=self.settings.eval.max_steps
            )
        ) as evaluation_steps:
            for evaluation_step in evaluation_steps:
                if self.heartbeat.request:
                    return None
                collector.add_step(evaluation_step)
                self._report_phase(phase, evaluation_step.work, message="")
        return collector
