"""The weighted sum of loss terms, and Adam with gradient clipping by global norm.

`Adam` holds the state and the update rule. Its subclasses apply it to weights that processes
share, and to float32 master weights without synchronizing a GPU.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from ridgeline.errors import RidgelineError

Losses = dict[str, Tensor]
"""Unweighted scalar terms by metric name. All are logged; those with a gradient are minimized."""

_MUON_LR_SCALE = 3.0
"""Muon's learning rate over AdamW's."""


def sum_losses(losses: Losses, weights: Mapping[str, float]) -> Tensor:
    """The weighted sum of the terms that have a gradient. The default weight is 1."""
    terms = []
    for name, loss in losses.items():
        if not isinstance(loss, Tensor) or loss.shape:
            raise RidgelineError(
                f"compute_losses returned {name!r}, which is not a scalar tensor. "
                "Reduce it, for example with .mean()."
            )
        if loss.requires_grad:
            terms.append(weights[name] * loss if name in weights else loss)
    if not terms:
        raise RidgelineError(
            "compute_losses returned no term with a gradient. Compute one from the batch's "
            "network outputs, without .detach()."
        )
    return sum(terms[1:], terms[0])


class Adam:
    def __init__(
        self,
        weights: Iterable[Tensor],
        max_grad_norm: float,
        epsilon: float = 1e-5,
        weight_decay: float = 0.0,
    ) -> None:
        self.weights = list(weights)
        self.max_grad_norm, self.epsilon, self.weight_decay = max_grad_norm, epsilon, weight_decay
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(weight) for weight in self.weights]
        self.step_counts = [weight.new_zeros(()) for weight in self.weights]

    def minimize(self, loss: Tensor, lr: float) -> None:
        """Take one step on `loss`. A weight that it does not depend on has a zero gradient."""
        loss.backward()
        nn.utils.clip_grad_norm_(self.weights, self.max_grad_norm)
        self._update_weights(_pop_gradients(self.weights), lr)

    def save(self) -> dict[str, Any]:
        """The state, in the format of `torch.optim.Adam.state_dict`."""
        return {"state": dict(enumerate(self._get_states()))}

    def load(self, saved: Mapping[str, Any]) -> None:
        states = self._get_states()
        for index, state in saved["state"].items():
            for name, tensor in states[index].items():
                tensor.copy_(state[name])

    def _get_states(self) -> list[dict[str, Tensor]]:
        states = zip(self.step_counts, self.means, self.squares, strict=True)
        return [{"step": n, "exp_avg": mean, "exp_avg_sq": square} for n, mean, square in states]

    @torch.no_grad()
    def _update_weights(
        self,
        gradients: list[Tensor],
        lr: float | Tensor,
        divisor: Tensor | None = None,
        skip: Tensor | None = None,
    ) -> None:
        """One fused kernel, which divides `gradients` by `divisor` and does nothing if `skip`."""
        adam(
            self.weights, gradients, self.means, self.squares, [], self.step_counts,
            fused=True, capturable=self.weights[0].is_cuda, grad_scale=divisor, found_inf=skip,
            lr=lr, beta1=0.9, beta2=0.999, eps=self.epsilon, weight_decay=self.weight_decay,
            amsgrad=False, maximize=False,
        )  # fmt: skip


class SharedAdam(Adam):
    """Adam on one flat vector, which several processes update without locks (Hogwild)."""

    def __init__(self, flat_weights: Tensor, max_grad_norm: float, worker_count: int) -> None:
        super().__init__([flat_weights], max_grad_norm)
        self.flat_weights = flat_weights
        self.update_counts = torch.zeros(worker_count, dtype=torch.int64)
        """One counter per worker, so that no increment is lost."""

    def share_memory(self) -> None:
        for tensor in (self.flat_weights, *self.means, *self.squares, self.update_counts):
            tensor.share_memory_()

    def apply_gradient(self, gradient: Tensor, worker_index: int, lr: float) -> float:
        """Clip `gradient` in place and take one step. Return its norm before clipping."""
        norm = math.sqrt(gradient.dot(gradient))
        if not math.isfinite(norm):
            raise RidgelineError(
                "The gradient is not finite (NaN or infinite), so it was not applied. "
                "Check the environment's rewards and observations, or lower agent.lr."
            )
        if norm > self.max_grad_norm:
            gradient.mul_(self.max_grad_norm / norm)
        self.step_counts = [self.update_counts.sum().float()]
        self._update_weights([gradient], lr)
        self.update_counts[worker_index] += 1
        return norm

    def save(self) -> dict[str, Any]:
        moments = torch.stack([*self.means, *self.squares])
        return {"moments": moments, "updates": int(self.update_counts.sum())}

    def load(self, saved: Mapping[str, Any]) -> None:
        for moment, value in zip((*self.means, *self.squares), saved["moments"], strict=True):
            moment.copy_(value)
        self.update_counts[0] = saved["updates"]


class MixedPrecisionAdam(Adam):
    """Adam on a flat float32 master copy of a network, which computes in `dtype`.

    In bfloat16 a small step would round to zero. A step reads nothing back from the device, so a
    CUDA graph can capture it.
    """

    def __init__(
        self,
        network: nn.Module,
        dtype: torch.dtype,
        lr: float,
        max_grad_norm: float,
        epsilon: float,
        weight_decay: float,
        diverged: Tensor,
    ) -> None:
        """`diverged` is a flag that optimizers share. Once it is 1, none of them takes a step."""
        names, parameters = zip(*network.named_parameters(), strict=True)
        flat_weights = nn.utils.parameters_to_vector(parameters).detach()
        super().__init__([flat_weights], max_grad_norm, epsilon, weight_decay)
        self._lr, self._diverged = lr, diverged
        self._parameters: list[Tensor] = list(parameters)
        self._flat_gradient = torch.empty_like(flat_weights)
        self._gradients = self._split_by_parameter(self._flat_gradient)
        self.master_weights = dict(zip(names, self._split_by_parameter(flat_weights), strict=True))
        self.lr_scale = flat_weights.new_ones(())
        """A multiplier of the learning rate. Modify it in place."""
        for parameter in self._parameters:
            parameter.data = parameter.data.to(dtype)

    @torch.no_grad()
    def apply_gradients(self, loss: Tensor) -> None:
        """Apply and clear the accumulated gradients, unless they or `loss` are not finite."""
        if all(parameter.grad is None for parameter in self._parameters):
            return  # momentum and weight decay alone must not move a network without a loss
        torch._foreach_copy_(self._gradients, _pop_gradients(self._parameters))
        norm = torch.linalg.vector_norm(self._flat_gradient)
        self._diverged.masked_fill_(~(norm + loss).isfinite(), 1.0)
        divisor = (norm / self.max_grad_norm).clamp(min=1)
        lr = self._lr * self.lr_scale
        self._update_weights([self._flat_gradient], lr, divisor, self._diverged)
        torch._foreach_copy_(self._parameters, list(self.master_weights.values()))

    def save(self) -> dict[str, Any]:
        return {name: tensor.to("cpu", copy=True) for name, tensor in self._get_state().items()}

    def load(self, saved: Mapping[str, Any]) -> None:
        for name, tensor in self._get_state().items():
            tensor.copy_(saved[name])

    def _get_state(self) -> dict[str, Tensor]:
        """By checkpoint key."""
        (mean,), (square,), (step_count,) = self.means, self.squares, self.step_counts
        return {"mean": mean, "square": square, "steps": step_count, "pace": self.lr_scale}

    def _split_by_parameter(self, flat: Tensor) -> list[Tensor]:
        chunks = flat.split([parameter.numel() for parameter in self._parameters])
        return [chunk.view_as(p) for chunk, p in zip(chunks, self._parameters, strict=True)]


class Muon:
    """Muon (Jordan et al. 2024) on `hidden_weights`, and AdamW on a network's other parameters.

    A step reads nothing back from the device, so a CUDA graph can capture it.
    """

    def __init__(
        self,
        network: nn.Module,
        hidden_weights: list[Tensor],
        weight_decay: float,
        diverged: Tensor,
    ) -> None:
        """The flag `diverged` is set to 1 once a loss or a gradient is not finite."""
        hidden_ids = set(map(id, hidden_weights))
        others: list[Tensor] = [p for p in network.parameters() if id(p) not in hidden_ids]
        self._hidden, self._others = hidden_weights, others
        self._weight_decay, self._diverged = weight_decay, diverged
        self._state = {
            "momenta": [torch.zeros_like(weight) for weight in hidden_weights],
            "means": [torch.zeros_like(weight) for weight in others],
            "squares": [torch.zeros_like(weight) for weight in others],
            "step_counts": [weight.new_zeros(()) for weight in others],
        }

    def minimize(self, loss: Tensor, lr: Tensor) -> None:
        """Take one step on `loss`. A weight that it does not depend on has a zero gradient."""
        loss.backward()
        hidden_gradients, gradients = _pop_gradients(self._hidden), _pop_gradients(self._others)
        state = self._state
        with torch.no_grad():
            norms = torch.stack(torch._foreach_norm(hidden_gradients + gradients))
            self._diverged.masked_fill_(~(norms.sum() + loss).isfinite(), 1.0)
            adam(
                self._others, gradients, state["means"], state["squares"], [], state["step_counts"],
                fused=True, capturable=lr.is_cuda, decoupled_weight_decay=True, lr=lr, beta1=0.9,
                beta2=0.99, eps=1e-7, weight_decay=self._weight_decay, amsgrad=False,
                maximize=False,
            )  # fmt: skip
            if self._hidden:
                self._update_hidden_weights(hidden_gradients, _MUON_LR_SCALE * lr)

    def reset_state(self) -> None:
        for tensors in self._state.values():
            for tensor in tensors:
                tensor.zero_()

    def save(self) -> dict[str, Any]:
        return {name: [t.to("cpu", copy=True) for t in ts] for name, ts in self._state.items()}

    def load(self, saved: Mapping[str, Any]) -> None:
        for name, tensors in self._state.items():
            for tensor, value in zip(tensors, saved[name], strict=True):
                tensor.copy_(value)

    def _update_hidden_weights(self, gradients: list[Tensor], lr: Tensor) -> None:
        torch._foreach_lerp_(self._state["momenta"], gradients, 0.1)
        torch._foreach_lerp_(gradients, self._state["momenta"], 0.9)  # Nesterov momentum
        steps = orthogonalize_matrices([gradient.flatten(1) for gradient in gradients])
        for weight, step in zip(self._hidden, steps, strict=True):
            scale = max(len(step) / step.shape[1], 1) ** 0.5
            step.mul_(scale).add_(weight.flatten(1), alpha=self._weight_decay)
            weight.addcmul_(step.view_as(weight), lr, value=-1)


def orthogonalize_matrices(matrices: list[Tensor]) -> list[Tensor]:
    """Move each matrix's singular values toward 1, with five Newton-Schulz iterations.

    They run on Gram matrices, batched by size, which is cheaper for wide matrices than the
    iteration of `torch.optim.Muon`. That one also needs bfloat16, which most CPUs emulate.
    """
    wide = [matrix if len(matrix) <= matrix.shape[1] else matrix.T for matrix in matrices]
    results = list(matrices)
    for size in set(map(len, wide)):
        indices = [index for index, matrix in enumerate(wide) if len(matrix) == size]
        gram = torch.stack([wide[index] @ wide[index].T for index in indices])
        squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-20
        gram, factors = gram / squared_norm, list[Tensor]()
        for _ in range(5):
            if factors:
                gram = factors[-1] @ gram @ factors[-1]
            factors.append(torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315))
            factors[-1].diagonal(dim1=1, dim2=2).add_(3.4445)
        products = functools.reduce(torch.bmm, factors[::-1]) * squared_norm.rsqrt()
        for index, product in zip(indices, products, strict=True):
            matrix = matrices[index]
            results[index] = product @ matrix if len(matrix) == size else matrix @ product.T
    return results


def _pop_gradients(parameters: list[Tensor]) -> list[Tensor]:
    """Return and clear each parameter's gradient. A missing gradient is zero."""
    gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    for parameter in parameters:
        parameter.grad = None
    return gradients
