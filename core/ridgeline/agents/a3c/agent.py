"""The A3C agent and its losses. The run's main process is worker 0."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean
from typing import Any

import torch
from numpy.typing import NDArray

from ridgeline.agents.a3c.curiosity import Curiosity
from ridgeline.agents.a3c.network import IMAGE_SIZE, Architecture, Network
from ridgeline.agents.a3c.settings import A3CSettings
from ridgeline.agents.a3c.worker import (
    RemoteWorker,
    RewardScaler,
    RolloutBatch,
    RolloutRequest,
    RolloutResult,
    SharedState,
    Worker,
)
from ridgeline.agents.base import Agent, Context, Decision, Progress, Snapshot, WorkerConnection
from ridgeline.agents.common.acceleration import select_acceleration
from ridgeline.agents.common.frame_stack import Sight
from ridgeline.agents.common.normalizer import Normalizer
from ridgeline.agents.common.optimizer import Losses, SharedAdam
from ridgeline.agents.factory import make_agent
from ridgeline.data.frame_storage import ArrayDict
from ridgeline.envs.base import View
from ridgeline.envs.factory import make_envs
from ridgeline.settings.environments import AtariSettings
from ridgeline.settings.schema import Settings


class A3C(Agent):
    def __init__(self, settings: Settings, context: Context) -> None:
        super().__init__(settings, context)
        assert isinstance(settings.agent, A3CSettings)
        torch.set_num_threads(1)  # one core per worker
        self.shared = self._create_shared_state(settings.agent)
        self.sight = self.shared.sight
        self.loss_weights = {"value_loss": settings.agent.value, "entropy": -settings.agent.entropy}
        """Coefficients of the terms of `compute_losses`. The default is 1."""
        self._step = 0
        self._worker_states: list[dict[str, Any] | None] = [None] * settings.agent.process_count
        self._local_worker: Worker | None = None
        self._remote_workers: list[RemoteWorker] = []
        self._evaluation_network: Network | None = None

    def compute_losses(self, batch: RolloutBatch) -> Losses:
        """The loss terms of one rollout. Each worker process calls it on its own instance."""
        log_policy = batch.logits.log_softmax(-1)  # (T, N, A)
        advantages = batch.returns - batch.values.detach()  # (T, N)
        if self.shared.settings.centre:
            advantages = advantages - advantages.mean()
        log_probabilities = log_policy.gather(-1, batch.actions[..., None])[..., 0]
        return {
            "policy_loss": -(log_probabilities * advantages).mean(),
            "value_loss": torch.nn.functional.mse_loss(batch.values, batch.returns),
            "entropy": -(log_policy.exp() * log_policy).sum(-1).mean(),
        }

    def advance(self) -> Progress:
        self._evaluation_network = None  # its weights are about to be stale
        local_worker = self._local_worker or self._start_workers()
        pending = sum(worker.pending_step_count for worker in self._remote_workers)
        unassigned = self.settings.steps - self._step - pending
        lr = self.shared.settings.lr
        if self.shared.settings.anneal:
            lr *= unassigned / max(self.settings.steps, 1)
        for worker in self._remote_workers:
            unassigned = worker.assign_steps(unassigned, lr)
        step_count = min(unassigned, local_worker.rollout_size)
        results = [local_worker.run_rollout(RolloutRequest(step_count, lr))] if step_count else []
        return self._record_results(results + self._receive_results(block=not step_count))

    def flush_pending_work(self) -> Progress | None:
        results = self._receive_results(block=True)
        return self._record_results(results) if results else None

    def act(self, stacks: NDArray[Any], state: NDArray[Any] | None = None) -> Decision:
        shared, network = self.shared, self._evaluation_network
        if network is None or len(stacks) > network.env_count:
            network = Network(shared.architecture, shared.dtype, 0, len(stacks))
            network.copy_weights(shared.optimizer.flat_weights)
            self._evaluation_network = network
        outputs = network.forward(stacks)
        values = outputs[:, -1].numpy() * shared.reward_scaler.divisor
        return Decision(outputs[:, :-1].softmax(-1).numpy(), values)

    def save(self) -> Snapshot:
        shared = self.shared
        if self._local_worker:
            remote_states = [worker.save() for worker in self._remote_workers]
            self._worker_states = [self._local_worker.save(), *remote_states]
        weights = shared.architecture.split_by_name(shared.optimizer.flat_weights)
        weights["rewards"] = shared.reward_scaler.totals.sum(0)  # `act` rescales values with them
        training = shared.optimizer.save() | {"step": self._step, "workers": self._worker_states}
        for intrinsic in shared.intrinsic_rewards:
            optimizer = intrinsic.optimizer
            training[intrinsic.name] = optimizer.save() | {
                "weights": optimizer.flat_weights.clone()
            }
        return Snapshot({name: weight.clone() for name, weight in weights.items()}, training)

    def load_weights(self, weights: dict[str, torch.Tensor]) -> None:
        shared = self.shared
        for name, view in shared.architecture.split_by_name(shared.optimizer.flat_weights).items():
            view.copy_(weights[name].view(view.shape))
        shared.reward_scaler.totals[0] = weights["rewards"]
        self._evaluation_network = None

    def load(self, training: dict[str, Any], replay: Iterable[tuple[int, ArrayDict]]) -> None:
        self._step = training["step"]
        self.shared.optimizer.load(training)
        for intrinsic in self.shared.intrinsic_rewards:
            intrinsic.optimizer.load(training[intrinsic.name])
            intrinsic.optimizer.flat_weights.copy_(training[intrinsic.name]["weights"])
        # A run may resume with fewer workers, or with more, which start without a state.
        worker_count = len(self._worker_states)
        self._worker_states = [*training["workers"], *self._worker_states][:worker_count]

    def close(self) -> None:
        if self._local_worker:
            self._local_worker.close()

    def create_worker(self, index: int, saved: dict[str, Any] | None) -> Worker:
        return Worker(self.shared, index, saved, self.compute_losses, self.loss_weights)

    def spawn_worker(self, index: int, saved: dict[str, Any] | None) -> RemoteWorker:
        assert self.context.spawn
        self.shared.share_memory()
        connection = self.context.spawn(_run_worker, self.settings, self.shared, index, saved)
        return RemoteWorker(connection, saved)

    def _create_shared_state(self, a3c: A3CSettings) -> SharedState:
        env, seed = self.settings.env, self.settings.seed
        is_atari = isinstance(env, AtariSettings)
        view, normalizer = View(IMAGE_SIZE, grey=is_atari), Normalizer(env, a3c.process_count)
        sight = Sight(view, a3c.stack, normalizer=normalizer)
        dtype = select_acceleration(torch.device("cpu"), a3c.precision).dtype
        with contextlib.closing(make_envs(env, 1, 0, training=False)) as envs:
            self.check_action_space(envs)
            normalizer.configure_features(envs.min_feature_stds)
            head_sizes = map(len, envs.action_heads)
            architecture = Architecture(envs.get_observation_space(view), a3c.stack, *head_sizes)
            intrinsic_rewards = (Curiosity(a3c, envs, sight, dtype, seed),) if a3c.curiosity else ()
        return SharedState(
            settings=a3c,
            env=env,
            seed=seed,
            sight=sight,
            architecture=architecture,
            dtype=dtype,
            optimizer=SharedAdam(architecture.create_weights(seed), a3c.clip, a3c.process_count),
            reward_scaler=RewardScaler(a3c.discount, a3c.process_count),
            reward_clip=1.0 if is_atari else math.inf,
            intrinsic_rewards=intrinsic_rewards,
        )

    def _start_workers(self) -> Worker:
        for index, saved in enumerate(self._worker_states[1:], start=1):
            self._remote_workers.append(self.spawn_worker(index, saved))
        self._local_worker = self.create_worker(0, self._worker_states[0])
        return self._local_worker

    def _receive_results(self, *, block: bool) -> list[RolloutResult]:
        workers = self._remote_workers
        return [result for worker in workers for result in worker.receive_results(block=block)]

    def _record_results(self, results: list[RolloutResult]) -> Progress:
        self._step += sum(result.step_count for result in results)
        metrics = defaultdict(list)
        for result in results:
            for name, value in result.metrics.items():
                metrics[name].append(value)
        return Progress(
            step=self._step,
            episodes=[episode for result in results for episode in result.episodes],
            means={name: fmean(values) for name, values in metrics.items()},
            totals={"updates": int(self.shared.optimizer.update_counts.sum())},
            finished=self._step >= self.settings.steps,
        )


def _run_worker(
    connection: WorkerConnection,
    settings: Settings,
    shared: SharedState,
    index: int,
    saved: dict[str, Any] | None,
) -> None:
    """A worker process's entry point. It instantiates the run's agent, which may be a subclass."""
    agent = make_agent(settings, Context())
    assert isinstance(agent, A3C)
    agent.shared = shared
    with contextlib.closing(agent.create_worker(index, saved)) as worker:
        worker.serve_requests(connection)
