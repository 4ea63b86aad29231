"""Step-by-step playback of a checkpoint, with imagined frames and activation steering.

H, W, C image height, width and channels; S stacked observations.
"""

import contextlib
import itertools
from collections.abc import Generator
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from ridgeline.agents.base import Agent, FramePredictor
from ridgeline.agents.common.distributions import Categorical
from ridgeline.common.images import convert_to_rgb
from ridgeline.common.playback_messages import (
    ActionProbability,
    PlaybackFrame,
    PlaybackRequest,
    RgbImage,
)
from ridgeline.envs.base import ImageSpace, View
from ridgeline.errors import InputError
from ridgeline.inference.evaluation import (
    EvaluationStep,
    load_agent,
    load_latest_weights,
    play_episodes,
)
from ridgeline.runs.checkpoints import find_valid_checkpoint, list_checkpoint_paths
from ridgeline.runs.directory import RunDirectory
from ridgeline.runs.run import read_run
from ridgeline.training.checkpoints import read_training_state
from ridgeline.training.runtime import configure_torch_process

IMAGINATION_HORIZON = 16
"""The open-loop prediction restarts from a real observation after this many steps."""

_MAX_EPISODES = 100_000
_MAX_VECTOR_LENGTH = 32
# Without stored principal components, they are fitted on this many evaluation steps.
_FIT_ENVS, _FIT_STEPS = 4, 500


class PlaybackSession:
    """Plays a run's latest checkpoint, and loads newer ones as they appear."""

    def __init__(self, directory: RunDirectory) -> None:
        configure_torch_process()
        # Starting a mission would abort the one that is running in that Minecraft instance.
        in_minecraft = read_run(directory.path).flat.get("env.backend") == "malmo"
        self._notice = "Playing in the simulator, to leave Minecraft free." if in_minecraft else ""
        self._directory, self._checkpoint_paths = directory, list_checkpoint_paths(directory)
        changes = {"env.backend": "simulator"} if in_minecraft else {}
        settings, self._agent, self._checkpoint_step = load_agent(directory, changes)
        self._rollout = _OpenLoopRollout(self._agent)
        self._steered = self._agent.create_steered_policy()
        self._evaluation_steps = play_episodes(
            self._steered or self._agent, settings, _MAX_EPISODES, env_count=1
        )
        self._last_step: EvaluationStep
        self._episode, self._length, self._score, self._outcome = 1, 0, 0.0, ""

    @property
    def needs_components(self) -> bool:
        """Whether steering must first fit the principal components, which takes seconds."""
        return self._steered is not None and not self._steered.is_fitted

    def reload_weights(self) -> None:
        if (paths := list_checkpoint_paths(self._directory)) == self._checkpoint_paths:
            return
        # A checkpoint that is deleted during the read is retried on the next call.
        with contextlib.suppress(InputError, OSError):
            self._checkpoint_step, self._checkpoint_paths = (
                load_latest_weights(self._agent, self._directory),
                paths,
            )
            if self._steered:
                self._steered.is_fitted = False

    def handle_request(self, request: PlaybackRequest) -> PlaybackFrame:
        """The first request must take at least one step."""
        if self._steered:
            if request.steering and not self._steered.is_fitted:
                with contextlib.closing(self._generate_stacks()) as stack_batches:
                    self._steered.fit_components(self._read_training_state, stack_batches)
            self._steered.set_steering(request.steering)
        for _ in range(request.steps):
            self._take_step()
            if self._outcome:
                break
        return self._make_frame()

    def _read_training_state(self) -> dict[str, Any] | None:
        with contextlib.suppress(InputError, OSError):  # only its weights may be intact
            checkpoint = find_valid_checkpoint(self._directory)
            if checkpoint and not checkpoint.is_pruned:
                return dict(read_training_state(checkpoint)["agent"])
        return None

    def _generate_stacks(self) -> Generator[NDArray[Any], None, None]:
        episode_count = _FIT_ENVS * _FIT_STEPS  # more than can end
        evaluation_steps = play_episodes(
            self._agent, self._agent.settings, episode_count, env_count=_FIT_ENVS
        )
        with contextlib.closing(evaluation_steps):
            yield from (
                step.senses.stacks for step in itertools.islice(evaluation_steps, _FIT_STEPS)
            )

    def _take_step(self) -> None:
        if self._outcome:
            self._episode, self._length, self._score = self._episode + 1, 0, 0.0
        step = self._last_step = next(self._evaluation_steps)
        self._length += 1
        self._score += float(step.outcome.rewards[0])
        ended = step.outcome.episodes.get(0)
        self._outcome = ended.get("outcome", "over") if ended else ""
        self._rollout.update_frame(step)

    def _make_frame(self) -> PlaybackFrame:
        step, effect = self._last_step, None
        envs, imagined, heads = step.senses.envs, self._rollout.frame, []
        has_images = isinstance(envs.get_observation_space(View()), ImageSpace)
        is_categorical = isinstance(step.decision.distribution, Categorical)
        if is_categorical and isinstance(envs.action_space, spaces.Discrete):
            unsteered = steered = step.decision.probabilities[0]
            if self._steered:
                unsteered, steered, effect = self._steered.compare_policies()
            heads = _compute_head_marginals(
                envs.action_heads, int(step.actions[0]), steered, unsteered
            )
        observation = envs.observe(View(), step.env_indices)[0]
        return PlaybackFrame(
            checkpoint_step=self._checkpoint_step,
            episode=self._episode,
            length=self._length,
            score=self._score,
            outcome=self._outcome,
            action_heads=heads,
            value=float(step.decision.values[0]),
            info=envs.get_info(0),
            image=_to_rgb_image(observation) if has_images else None,
            vector=() if has_images else tuple(observation[:_MAX_VECTOR_LENGTH].tolist()),
            imagined_image=None if imagined is None else _to_rgb_image(imagined),
            imagined_steps=self._rollout.steps,
            steering_effect=effect,
            notice=self._notice,
        )


class _OpenLoopRollout:
    """A world model's predicted frames for the actions that the agent really takes."""

    def __init__(self, agent: Agent) -> None:
        self.steps = 0
        self.frame: NDArray[np.uint8] | None = None
        self._agent = agent
        self._predictor: FramePredictor | None = None

    def update_frame(self, step: EvaluationStep) -> None:
        if self._predictor is None or self.steps == IMAGINATION_HORIZON:
            stack = step.senses.stacks[0]  # (S, H, W, C)
            self._predictor, self.steps = self._agent.create_frame_predictor(stack), 0
            self.frame = stack[-1] if self._predictor else None
        else:
            self.steps += 1
            self.frame = self._predictor.predict_frame(int(step.actions[0]))
        if step.outcome.ended[0]:
            self._predictor = None


def _compute_head_marginals(
    heads: tuple[tuple[str, ...], ...], action: int, steered: NDArray[Any], unsteered: NDArray[Any]
) -> list[list[ActionProbability]]:
    """Each action head's marginals, from the probabilities (A,) of the joint actions."""
    sizes = [len(names) for names in heads]
    stacked = np.stack([steered, unsteered], axis=-1).reshape(*sizes, 2)
    results = []
    for axis, taken in enumerate(np.unravel_index(action, sizes)):
        marginals = np.moveaxis(stacked, axis, 0).reshape(sizes[axis], -1, 2).sum(1).tolist()
        named = enumerate(zip(heads[axis], marginals, strict=True))
        results.append(
            [
                ActionProbability(name, i == int(taken), *probabilities)
                for i, (name, probabilities) in named
            ]
        )
    return results


def _to_rgb_image(image: NDArray[np.uint8]) -> RgbImage:
    height, width, _ = image.shape
    return RgbImage(convert_to_rgb(image).tobytes(), width, height)
