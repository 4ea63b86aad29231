"""Precision, compilation and CUDA graphs."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import torch
from numpy.typing import NDArray
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., object])

# Eager calls before a capture, in which libraries select kernels and compile.
_WARMUP_CALLS = 3
# Reading a metric synchronizes the host with a GPU, so there it happens once per this many updates.
_GPU_METRIC_INTERVAL = 20


class Acceleration(NamedTuple):
    """How an agent's networks and updates execute. None of it changes the algorithm."""

    device: torch.device
    dtype: torch.dtype
    compile: bool
    cuda_graph: bool

    def compile_function(self, function: Function) -> Function:
        """`function`, compiled as one graph with static shapes if compilation is enabled."""
        if not self.compile:
            return function
        return cast(Function, torch.compile(function, fullgraph=True, dynamic=False))


def select_acceleration(
    device: torch.device, precision: str, compile: bool = False, cuda_graph: bool = False
) -> Acceleration:
    """Resolve an agent's settings for `device`.

    A `precision` of `auto` is bfloat16 on a CPU that supports it, where it is at least twice as
    fast, and float32 elsewhere.
    """
    if precision == "auto":
        features = torch.cpu.get_capabilities()
        has_bfloat16 = features.get("avx512_bf16") or features.get("amx_bf16")
        precision = "bfloat16" if device.type == "cpu" and has_bfloat16 else "float32"
    dtype = {"bfloat16": torch.bfloat16, "float32": torch.float32}[precision]
    return Acceleration(device, dtype, compile, cuda_graph and device.type == "cuda")


class UpdateRunner:
    """Runs an update on the device, as a CUDA graph if that is enabled, and reads its metrics."""

    def __init__(
        self, update: Callable[..., Mapping[str, Tensor]], acceleration: Acceleration
    ) -> None:
        """`update` takes tensors, returns scalar metrics, and reads nothing back to the host."""
        self._update, self._device = update, acceleration.device
        self._run: Callable[..., Tensor] = self._update_and_stack
        if acceleration.cuda_graph:
            self._run = CudaGraphFunction(self._run)
        self._metric_interval = _GPU_METRIC_INTERVAL if self._device.type == "cuda" else 1
        self._metric_names: list[str] = []
        self._call_count = 0

    def __call__(self, *inputs: NDArray[Any]) -> dict[str, float]:
        """Update once. The metrics are empty on the calls that do not read them."""
        tensors = (torch.from_numpy(x).to(self._device, non_blocking=True) for x in inputs)
        metrics = self._run(*tensors)
        self._call_count += 1
        if (self._call_count - 1) % self._metric_interval:
            return {}
        return dict(zip(self._metric_names, metrics.tolist(), strict=True))

    def _update_and_stack(self, *inputs: Tensor) -> Tensor:
        metrics = self._update(*inputs)
        self._metric_names = list(metrics)
        return torch.stack([value.float() for value in metrics.values()])


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class CudaGraphFunction:
    """A function with one CUDA graph per set of input shapes. Every call runs it exactly once."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._call_counts: Counter[tuple[torch.Size, ...]] = Counter()
        self._graphs: dict[tuple[torch.Size, ...], _CapturedGraph] = {}
        self._stream = torch.cuda.Stream()

    def __call__(self, *inputs: Tensor) -> Tensor:
        """The next call overwrites the output."""
        shapes = tuple(tensor.shape for tensor in inputs)
        self._call_counts[shapes] += 1
        if self._call_counts[shapes] <= _WARMUP_CALLS:
            return self._run_eagerly(*inputs)
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture_graph(*inputs)
        graph, static_inputs, output = self._graphs[shapes]
        for static_input, value in zip(static_inputs, inputs, strict=True):
            static_input.copy_(value)
        graph.replay()
        return output

    def _run_eagerly(self, *inputs: Tensor) -> Tensor:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            output = self._function(*inputs)
        torch.cuda.current_stream().wait_stream(self._stream)
        return output

    def _capture_graph(self, *inputs: Tensor) -> _CapturedGraph:
        """Record the kernels without running them."""
        graph, static_inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        with torch.cuda.graph(graph, stream=self._stream):
            return _CapturedGraph(graph, static_inputs, self._function(*static_inputs))
