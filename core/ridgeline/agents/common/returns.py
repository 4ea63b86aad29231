"""Discounted returns, n-step returns and lambda-returns. B batch, T time, n rewards per return."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Value = TypeVar("Value", bound=Any)
"""A number, or an array with one element per environment."""


def compute_discounted_returns(
    rewards: Sequence[Value], discounts: Sequence[Value], last_value: Value
) -> list[Value]:
    """R[t] = rewards[t] + discounts[t] * R[t + 1], with R[T] = `last_value`.

    `discounts[t]` is 0 where an episode ends at step t.
    """
    returns = []
    for reward, discount in zip(reversed(rewards), reversed(discounts), strict=True):
        last_value = reward + discount * last_value
        returns.append(last_value)
    return returns[::-1]


def compute_n_step_returns(
    rewards: NDArray[Any], terminated: NDArray[np.bool_], truncated: NDArray[np.bool_], gamma: float
) -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.int64]]:
    """The return from the start of each window of steps (B, n), up to the end of its episode.

    A terminal step counts. A truncated step does not: the return bootstraps from the observation
    before it. The results, each (B,), are the sum of discounted rewards, the discount of the
    bootstrap value (0 after a termination), and the number of steps counted.
    """
    is_counted = (truncated.cumsum(axis=1) == 0) & (terminated.cumsum(axis=1) == terminated)
    returns = (is_counted * gamma ** np.arange(rewards.shape[1]) * rewards).sum(axis=1)
    step_counts = is_counted.sum(axis=1)
    discounts = gamma**step_counts * ~(terminated & is_counted).any(axis=1)
    return returns.astype(np.float32), discounts.astype(np.float32), step_counts


def compute_lambda_returns(
    rewards: Tensor, discounts: Tensor, values: Tensor, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Lambda-returns and their advantages (GAE), both (B, T), from `values` (B, T + 1).

    A[t] = delta[t] + gae_lambda * discounts[t] * A[t + 1], where delta is the TD error and
    `discounts[t]` is 0 at the end of an episode. The lambda-return is A[t] + values[t].
    """
    td_errors = rewards + discounts * values[:, 1:] - values[:, :-1]
    columns = [td_errors[:, -1]]
    for t in reversed(range(td_errors.shape[1] - 1)):
        column = torch.addcmul(td_errors[:, t], discounts[:, t], columns[-1], value=gae_lambda)
        columns.append(column)
    advantages = torch.stack(columns[::-1], dim=1)
    return advantages + values[:, :-1], advantages
