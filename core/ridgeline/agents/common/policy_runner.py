"""Stepping environments with an evaluation policy: sampling, action repeat and recurrent state."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ridgeline.agents.base import Decision, Policy
from ridgeline.agents.common.frame_stack import Senses
from ridgeline.envs.base import Indices, Outcome
from ridgeline.errors import RidgelineError


class PolicyRunner:
    def __init__(self, policy: Policy, senses: Senses, rng: np.random.Generator) -> None:
        self._policy, self._senses, self._rng = policy, senses, rng
        initial = policy.initial_state
        self._states = None if initial is None else np.stack([initial] * senses.envs.count)
        self._distribution_type: Any = None
        self._outputs: list[NDArray[Any]] = []
        """Each environment's latest value, followed by its distribution's parameters."""

    def step(self, indices: Indices) -> tuple[Decision, NDArray[Any], Outcome]:
        """Step environments `indices`. A repeated action is returned with its original decision.

        The caller restarts the episodes that ended.
        """
        if len(deciding := indices[self._senses.deciding[indices]]):
            self._store_decision(self._act(deciding), deciding)
        values, *parameters = (output[indices] for output in self._outputs)
        distribution = self._distribution_type(*parameters)
        actions = self._senses.choose(distribution, self._rng, indices)
        outcome = self._senses.step(actions, indices)
        if self._states is not None:
            self._states[indices[outcome.ended]] = self._policy.initial_state
        return Decision(distribution=distribution, values=values), actions, outcome

    def _act(self, indices: Indices) -> Decision:
        stacks = self._senses.stacks[indices]
        if self._states is None:
            return self._policy.act(stacks)
        decision = self._policy.act(stacks, self._states[indices])
        if decision.state is None:
            raise RidgelineError(
                "The agent has an initial_state, but `act` returned no state. "
                "Pass the next state as Decision(..., state=...)."
            )
        self._states[indices] = decision.state
        return decision

    def _store_decision(self, decision: Decision, indices: Indices) -> None:
        outputs = [np.asarray(output) for output in (decision.values, *decision.distribution)]
        if any(output.shape[:1] != indices.shape for output in outputs):
            raise RidgelineError(
                f"`act` was given {len(indices)} observations, and returned arrays of shapes "
                f"{[output.shape for output in outputs]}. Give the values and each parameter of "
                "the distribution one row per observation."
            )
        if not self._outputs:
            self._distribution_type = type(decision.distribution)
            count = self._senses.envs.count
            self._outputs = [np.zeros((count, *x.shape[1:]), x.dtype) for x in outputs]
        for buffer, output in zip(self._outputs, outputs, strict=True):
            buffer[indices] = output
