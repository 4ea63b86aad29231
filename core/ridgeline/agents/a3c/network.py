"""The policy and value network, with an explicit backward pass over one flat weight vector.

The forward pass that selects actions stores its activations, and one backward pass covers the
whole rollout. Autograd would need a backward pass per step, or a second forward pass.

T rollout steps, N environments, S stacked observations, A actions, B batch; H, W, C image height,
width and channels.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ridgeline.envs.base import ImageSpace

IMAGE_SIZE = 84
_FIRST_STRIDE = 4
_PIXEL_SCALE = 1 / 64
_ONEDNN_MIN_MULTIPLICATIONS = 15_000_000
"""The size of a matrix product from which oneDNN's speed outweighs its call overhead."""


class Layer(Protocol):
    name: str
    weight_shape: tuple[int, ...]
    output_shape: tuple[int, ...]

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor: ...

    def backward(
        self, inputs: Tensor, weight: Tensor, output_grad: Tensor, needs_input_grad: bool
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        """The gradients of the inputs (if `needs_input_grad`), the weight and the bias."""


class Dense:
    def __init__(self, name: str, input_shape: tuple[int, ...], unit_count: int) -> None:
        self.name = name
        self.weight_shape: tuple[int, ...] = (unit_count, math.prod(input_shape))
        self.output_shape: tuple[int, ...] = (unit_count,)

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _apply_linear(inputs.flatten(1), weight, bias)

    def backward(
        self, inputs: Tensor, weight: Tensor, output_grad: Tensor, needs_input_grad: bool
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        input_grad = None
        if needs_input_grad:
            input_grad = _apply_linear(output_grad, weight.T).view_as(inputs)
        return input_grad, _apply_linear(output_grad.T, inputs.flatten(1).T), output_grad.sum(0)


class FactoredHead(Dense):
    """Logits for several independent action heads and a value, output as joint logits and a value.

    A joint action's logit is the sum of its heads' logits. The softmax over joint actions is then
    the product of the heads' softmaxes, and its entropy is the sum of theirs.
    """

    def __init__(
        self, name: str, input_shape: tuple[int, ...], head_sizes: tuple[int, ...]
    ) -> None:
        super().__init__(name, input_shape, sum(head_sizes) + 1)
        self.output_shape = (math.prod(head_sizes) + 1,)
        choices = torch.from_numpy(np.indices(head_sizes)).flatten(1)  # (heads, A)
        one_hot = torch.cat([functional.one_hot(choice) for choice in choices], dim=1)
        self._summation: Tensor = torch.block_diag(one_hot, torch.ones(1, 1))
        """(A + 1, units): 1 where a unit contributes to an output."""

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return super().forward(inputs, weight, bias) @ self._summation.T

    def backward(
        self, inputs: Tensor, weight: Tensor, output_grad: Tensor, needs_input_grad: bool
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        return super().backward(inputs, weight, output_grad @ self._summation, needs_input_grad)


class Convolution:
    """A square, unpadded convolution of images (B, H, W, C), with weights (out, size, size, C).

    It treats `stride` adjacent columns as one column with more channels. The arithmetic and the
    memory layout are unchanged, and the CPU's vector registers are filled even if C is small.
    """

    def __init__(
        self, name: str, input_shape: tuple[int, ...], filters: int, kernel_size: int, stride: int
    ) -> None:
        height, width, channels = input_shape
        self.name = name
        self.weight_shape: tuple[int, ...] = (filters, kernel_size, kernel_size, channels)
        output_sizes = ((size - kernel_size) // stride + 1 for size in (height, width))
        self.output_shape: tuple[int, ...] = (*output_sizes, filters)
        self._strides = [stride, 1]
        self._folded_channels = stride * channels

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        inputs, weight = self._fold_columns(inputs), self._fold_columns(weight)
        return functional.conv2d(inputs, weight, bias, self._strides).permute(0, 2, 3, 1)

    def backward(
        self, inputs: Tensor, weight: Tensor, output_grad: Tensor, needs_input_grad: bool
    ) -> tuple[Tensor | None, Tensor, Tensor]:
        input_grad, weight_grad, bias_grad = torch.ops.aten.convolution_backward(
            output_grad.permute(0, 3, 1, 2),
            self._fold_columns(inputs),
            self._fold_columns(weight),
            bias_sizes=[len(weight)],
            stride=self._strides,
            padding=[0, 0],
            dilation=[1, 1],
            transposed=False,
            output_padding=[0, 0],
            groups=1,
            output_mask=[needs_input_grad, True, True],
        )
        input_grad = _unfold_columns(input_grad, inputs.shape) if needs_input_grad else None
        return input_grad, _unfold_columns(weight_grad, weight.shape), bias_grad

    def _fold_columns(self, tensor: Tensor) -> Tensor:
        """View (B, H, W, C) as (B, stride * C, H, W / stride) in channels-last format."""
        return tensor.view(*tensor.shape[:2], -1, self._folded_channels).permute(0, 3, 1, 2)


class ParameterLayout:
    """The positions of layers' parameters in one flat vector, which is fast to copy and update."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers = layers
        self._shapes: dict[str, tuple[int, ...]] = {}
        for layer in layers:
            self._shapes[f"{layer.name}.weight"] = layer.weight_shape
            self._shapes[f"{layer.name}.bias"] = layer.weight_shape[:1]
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self.parameter_count = sum(self._sizes)

    def split_by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat`, by checkpoint key."""
        chunks = zip(self._shapes.items(), flat.split(self._sizes), strict=True)
        return {name: chunk.view(shape) for (name, shape), chunk in chunks}

    def split_by_layer(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of `flat`, as each layer's weight and bias."""
        views = list(self.split_by_name(flat).values())
        return list(zip(views[::2], views[1::2], strict=True))

    def create_weights(self, seed: int) -> Tensor:
        """He initialization. The last layer's outputs start near 0, so a policy starts uniform."""
        flat, generator = torch.zeros(self.parameter_count), torch.Generator().manual_seed(seed)
        *hidden_layers, (output_weight, _) = self.split_by_layer(flat)
        for weight, _ in hidden_layers:
            torch.nn.init.kaiming_uniform_(weight.flatten(1), generator=generator)
        output_weight.normal_(0, 0.01 / 16, generator=generator)
        return flat


class Architecture(ParameterLayout):
    """The paper's layers (conv 16 8x8/4, conv 32 4x4/2, 256 units), or an MLP for vectors.

    The activation is ReLU for images and tanh for vectors. The head outputs A logits and a value.
    """

    def __init__(self, observation_space: spaces.Box, stack: int, *head_sizes: int) -> None:
        """`head_sizes` are the numbers of alternatives of each action head."""
        shape = observation_space.shape
        self.input_shape = (*shape[:-1], shape[-1] * stack)
        self.has_image_input = isinstance(observation_space, ImageSpace)
        layers: list[Layer]
        if self.has_image_input:
            first = Convolution("conv1", self.input_shape, 16, 8, _FIRST_STRIDE)
            layers = [first, Convolution("conv2", first.output_shape, 32, 4, 2)]
        else:
            layers = [Dense("input", self.input_shape, 256)]
        hidden = Dense("hidden", layers[-1].output_shape, 256)
        super().__init__([*layers, hidden, FactoredHead("head", hidden.output_shape, head_sizes)])


class Network:
    """A worker's local copy of the weights, with each layer's inputs for T steps.

    The head always computes in float32, because advantages are small differences of values.
    """

    def __init__(
        self, architecture: Architecture, dtype: torch.dtype, step_count: int, env_count: int
    ) -> None:
        self.env_count = env_count
        self._architecture, self._layers = architecture, architecture.layers
        self._has_image_input = architecture.has_image_input
        self._input_scale = _PIXEL_SCALE if self._has_image_input else 1.0
        hidden_dtype = dtype if self._has_image_input else torch.float32
        dtypes = [hidden_dtype] * (len(self._layers) - 1) + [torch.float32]
        self._flat_gradient = torch.empty(architecture.parameter_count)
        self._gradients = architecture.split_by_layer(self._flat_gradient)
        self._weights = [
            (torch.empty_like(weight, dtype=layer_dtype), torch.empty_like(bias, dtype=layer_dtype))
            for (weight, bias), layer_dtype in zip(self._gradients, dtypes, strict=True)
        ]
        shapes = [architecture.input_shape, *(layer.output_shape for layer in self._layers[:-1])]
        self._inputs = [  # (T + 1, N, ...); the last row is for passes without a gradient
            torch.empty(step_count + 1, env_count, *shape, dtype=layer_dtype)
            for shape, layer_dtype in zip(shapes, dtypes, strict=True)
        ]

    def copy_weights(self, flat: Tensor) -> None:
        sources = self._architecture.split_by_layer(flat)
        for (weight, bias), source in zip(self._weights, sources, strict=True):
            weight.copy_(source[0])
            bias.copy_(source[1])
        self._weights[0][0].mul_(self._input_scale)  # cheaper than scaling every pixel

    def forward(self, stacks: NDArray[Any], step: int = -1) -> Tensor:
        """Map `stacks` (N, S, ...) to logits and value (N, A + 1); store activations at `step`."""
        outputs = torch.from_numpy(_center_pixels(stacks) if self._has_image_input else stacks)
        for layer, buffer, weights in zip(self._layers, self._inputs, self._weights, strict=True):
            inputs = buffer[step, : len(stacks)]
            inputs.copy_(outputs.view(inputs.shape))
            if layer is not self._layers[0]:
                inputs.relu_() if self._has_image_input else inputs.tanh_()
            outputs = layer.forward(inputs, *weights)
        return outputs

    def backward(self, output_grad: Tensor) -> Tensor:
        """The flat gradient, from that of the outputs (T, N, A + 1) of the stored steps."""
        step_count, output_grad = len(output_grad), output_grad.flatten(0, 1)
        for index in reversed(range(len(self._layers))):
            inputs = self._inputs[index][:step_count].flatten(0, 1)
            input_grad, *gradients = self._layers[index].backward(
                inputs, self._weights[index][0], output_grad.to(inputs.dtype), index > 0
            )
            for buffer, gradient in zip(self._gradients[index], gradients, strict=True):
                buffer.copy_(gradient)
            if input_grad is not None:
                output_grad = self._backward_activation(input_grad, inputs)
        self._gradients[0][0].mul_(self._input_scale)
        return self._flat_gradient

    def _backward_activation(self, gradient: Tensor, activations: Tensor) -> Any:
        if self._has_image_input:
            return torch.ops.aten.threshold_backward(gradient, activations, 0)
        return torch.ops.aten.tanh_backward(gradient, activations)


def _apply_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, avoiding MKL for large float32 products: on AMD it is half as fast."""
    is_large = len(inputs) * weight.numel() >= _ONEDNN_MIN_MULTIPLICATIONS
    if is_large and inputs.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return outputs
    return functional.linear(inputs, weight, bias)


def _unfold_columns(folded: Tensor, shape: torch.Size) -> Tensor:
    return folded.permute(0, 2, 3, 1).reshape(shape)


def _center_pixels(stacks: NDArray[np.uint8]) -> NDArray[np.int8]:
    """Images (N, S, H, W, C) minus 128, in the layout (N, H, W / 4, S, 4 * C).

    The first layer reads 4 columns at a time, in any fixed order, and copying 4 bytes as one word
    is several times faster than interleaving the stack pixel by pixel.
    """
    count, stack, height, width, channels = stacks.shape
    words = stacks.reshape(count, stack, height, width // _FIRST_STRIDE, -1).view(np.uint32)
    centered = np.empty((count, *words.shape[2:4], stack, channels), np.uint32)
    for frame in range(stack):  # flipping a byte's top bit subtracts 128 from it as an int8
        np.bitwise_xor(words[:, frame], 0x80808080, out=centered[..., frame, :])
    return centered.view(np.int8)
