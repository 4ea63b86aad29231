"""The dynamics model: a Transformer-XL that predicts the next z, the reward and the discount.

The transformer has post-norm layers, relative position attention and a key-value cache.
Q query tokens, L key tokens, M relative distances, J heads of size E.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ridgeline.agents.common.networks import ScalarHead, build_mlp, init_he
from ridgeline.agents.twm.autoencoder import LatentDistribution
from ridgeline.agents.twm.settings import DynamicsSettings, TWMSettings


class LayerCache(NamedTuple):
    keys: Tensor  # (B, J, L, E)
    values: Tensor  # (B, J, L, E)
    positions: Tensor  # (M, J, E): W_pos R, which is the same at every step


class KVCache(NamedTuple):
    """The last L tokens, in a ring buffer that is modified in place, so that shapes are static."""

    layers: list[LayerCache]
    token_indices: Tensor  # (L,) the index of each slot's token
    episode_ids: Tensor  # (B, L) its episode; -1 in an empty slot
    token_count: Tensor  # () the index of the next token


class AttentionSpan(NamedTuple):
    queries: slice
    """Selects the query tokens among the new tokens."""
    distances: Tensor  # (Q, L) in tokens
    mask: Tensor  # (B, 1, Q, L) True where attention is not allowed
    slots: Tensor
    """The cache slots of the new tokens."""


class TransformerLayer(nn.Module):
    def __init__(self, settings: DynamicsSettings, fused: bool) -> None:
        super().__init__()
        width = settings.width
        self.head_count, self.dropout, self.fused = settings.heads, settings.dropout, fused
        self.scale = 1 / math.sqrt(width)  # as published: by the token size, not the head size
        self.query = nn.Linear(width, width, bias=False)
        self.key_value = nn.Linear(width, 2 * width, bias=False)
        self.position = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.expand = nn.Linear(width, settings.feedforward)
        self.contract = nn.Linear(settings.feedforward, width)
        self.attention_norm, self.feedforward_norm = nn.LayerNorm(width), nn.LayerNorm(width)

    def project_positions(self, encodings: Tensor) -> Tensor:
        return self._split_heads(self.position(encodings))

    def forward(
        self,
        x: Tensor,
        span: AttentionSpan,
        u: Tensor,
        v: Tensor,
        positions: Tensor,
        cache: LayerCache | None,
    ) -> Tensor:
        """Map tokens `x` (B, tokens, D) to the outputs (B, Q, D) of the query tokens."""
        projected = self.key_value(x).chunk(2, -1)
        keys, values = (self._split_heads(part).transpose(1, 2) for part in projected)
        if cache:
            keys = cache.keys.index_copy_(2, span.slots, keys)
            values = cache.values.index_copy_(2, span.slots, values)
        x = x[:, span.queries]
        queries = self._split_heads(self.query(x))  # (B, Q, J, E)

        # score = ((Q + u)·K + (Q + v)·W_pos R) * scale, with the second term as a bias.
        by_distance = torch.einsum("bqje,mje->bjqm", queries + v, positions) * self.scale
        bias = by_distance.gather(-1, span.distances.expand(*by_distance.shape[:2], -1, -1))
        bias = bias.masked_fill(span.mask, -math.inf)
        attended = self._attend((queries + u).transpose(1, 2), keys, values, bias)

        attended = self.output(attended.transpose(1, 2).flatten(2))
        x = self.attention_norm(x + self._apply_dropout(attended))
        x = x + self._apply_dropout(self.contract(self._apply_dropout(F.silu(self.expand(x)))))
        outputs: Tensor = self.feedforward_norm(x)
        return outputs

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        if self.fused:
            dropout = self.dropout if self.training else 0.0
            return F.scaled_dot_product_attention(
                queries, keys, values, bias, dropout, scale=self.scale
            )
        weights = bias.add(queries @ keys.mT, alpha=self.scale).softmax(-1)
        return self._apply_dropout(weights) @ values

    def _split_heads(self, features: Tensor) -> Tensor:
        return torch.unflatten(features, -1, (self.head_count, -1))

    def _apply_dropout(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.dropout) if self.training and self.dropout else x


class Transformer(nn.Module):
    """Reads `tokens_per_step` tokens for each step, and outputs that of each step's last token."""

    encodings: Tensor

    def __init__(self, settings: DynamicsSettings, tokens_per_step: int, fused: bool) -> None:
        super().__init__()
        self.settings, self.tokens_per_step = settings, tokens_per_step
        self.layers = nn.ModuleList(
            TransformerLayer(settings, fused) for _ in range(settings.layers)
        )
        shape = (settings.heads, settings.width // settings.heads)
        self.u = nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape)))
        self.v = nn.Parameter(nn.init.xavier_uniform_(torch.empty(shape)))
        distances = torch.arange((settings.memory + 1) * tokens_per_step)[:, None]
        angles = distances / 10_000 ** (torch.arange(0, settings.width, 2) / settings.width)
        encodings = torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)  # R, (M, D)
        self.register_buffer("encodings", encodings, persistent=False)

    def create_cache(self, batch_size: int, max_steps: int) -> KVCache:
        """An empty cache for feeding up to `max_steps` steps one at a time."""
        slot_count = min(max_steps, self.settings.memory + 1) * self.tokens_per_step
        shape = (batch_size, self.u.shape[0], slot_count, self.u.shape[1])
        token_indices = self.u.new_zeros(slot_count, dtype=torch.long)
        layers = [
            LayerCache(self.u.new_zeros(shape), self.u.new_zeros(shape), positions)
            for positions in self._project_positions()
        ]
        episode_ids = token_indices.new_full((batch_size, slot_count), -1)
        return KVCache(layers, token_indices, episode_ids, token_indices.new_zeros(()))

    def forward(self, x: Tensor, episode_ids: Tensor, cache: KVCache | None = None) -> Tensor:
        """Map tokens (B, T * tokens_per_step, D) to (B, T, D). Attention stays within an episode.

        With a `cache`, T is 1 and the tokens are added to it.
        """
        span = self._compute_span(episode_ids, cache)
        last = slice(self.tokens_per_step - 1, None, self.tokens_per_step)
        # The top layer's other outputs are unused, so they are not computed.
        top_span = AttentionSpan(last, span.distances[last], span.mask[:, :, last], span.slots)
        positions = [c.positions for c in cache.layers] if cache else self._project_positions()
        for depth, layer in enumerate(self.layers):
            layer_cache = cache.layers[depth] if cache else None
            layer_span = top_span if depth == len(self.layers) - 1 else span
            x = layer(x, layer_span, self.u, self.v, positions[depth], layer_cache)
        return x

    def _project_positions(self) -> list[Tensor]:
        encodings = F.dropout(self.encodings.to(self.u.dtype), self.settings.dropout, self.training)
        layers = [layer for layer in self.layers if isinstance(layer, TransformerLayer)]
        return [layer.project_positions(encodings) for layer in layers]

    def _compute_span(self, episode_ids: Tensor, cache: KVCache | None) -> AttentionSpan:
        indices = slots = torch.arange(episode_ids.shape[1], device=episode_ids.device)
        key_indices, key_episode_ids = indices, episode_ids
        if cache:
            indices = indices + cache.token_count
            slots = indices % len(cache.token_indices)
            cache.token_count.add_(len(indices))
            key_indices = cache.token_indices.index_copy_(0, slots, indices)
            key_episode_ids = cache.episode_ids.index_copy_(1, slots, episode_ids)
        distances = indices[:, None] - key_indices
        step_lags = (indices // self.tokens_per_step)[:, None] - key_indices // self.tokens_per_step
        out_of_range = (distances < 0) | (step_lags > self.settings.memory)
        mask = out_of_range | (episode_ids[:, :, None] != key_episode_ids[:, None, :])
        distances = distances.clamp(0, len(self.encodings) - 1)
        return AttentionSpan(slice(None), distances, mask[:, None], slots)


class Steps(NamedTuple):
    """Sequences of transitions. Every field is (B, T)."""

    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    """0 where the episode terminated."""
    dones: Tensor
    """True where the next step belongs to another episode."""


class Prediction(NamedTuple):
    prior: LatentDistribution
    """p(z) of the next step, (B, T, Z)."""
    rewards: Tensor  # (B, T)
    discount_logits: Tensor  # (B, T)


class DynamicsModel(nn.Module):
    def __init__(self, settings: TWMSettings, action_count: int) -> None:
        super().__init__()
        dynamics, self.latent = settings.dynamics, settings.latent
        width, norm, separate = dynamics.width, settings.norm, dynamics.tokens == "separate"
        self.embed_latent = nn.Sequential(*build_mlp((self.latent.size, width), norm))
        self.embed_action = nn.Embedding(action_count, width)
        self.embed_reward = nn.Sequential(*build_mlp((1, width), False)) if separate else None
        self.transformer = Transformer(dynamics, 3 if separate else 1, settings.fused_attention)

        def build_head(sizes: tuple[int, ...], output: nn.Linear, bias: float = 0.0) -> nn.Module:
            hidden = build_mlp(sizes, norm, dynamics.dropout)
            return nn.Sequential(*hidden, init_he(output, is_output=True, bias=bias))

        latent_sizes = (width, *dynamics.latent_hidden)
        scalar_sizes = (width, *dynamics.scalar_hidden)
        discount_logit = math.log(settings.discount / (1 - settings.discount))
        self.latent_head = build_head(latent_sizes, nn.Linear(latent_sizes[-1], self.latent.size))
        self.reward_head = build_head(scalar_sizes, ScalarHead(scalar_sizes[-1]))
        self.discount_head = build_head(scalar_sizes, ScalarHead(scalar_sizes[-1]), discount_logit)

    def forward(self, z: Tensor, steps: Steps) -> Prediction:
        """Predict after every step of complete sequences `z` (B, T, Z)."""
        # No reward precedes the first step. That token is alone in episode 0, so it is masked.
        episode_ids = 1 + F.pad(steps.dones[:, :-1].cumsum(1), (1, 0))
        previous = (F.pad(x[:, :-1], (1, 0)) for x in (steps.rewards, episode_ids))
        previous_rewards, previous_ids = previous
        hidden = self.compute_hidden(z, steps.actions, previous_rewards, previous_ids, episode_ids)
        return self.predict(hidden)

    def compute_hidden(
        self,
        z: Tensor,
        actions: Tensor,
        previous_rewards: Tensor,
        previous_episode_ids: Tensor,
        episode_ids: Tensor,
        cache: KVCache | None = None,
    ) -> Tensor:
        """The hidden states (B, T, D) after `z` (B, T, Z) and `actions` (B, T).

        The token order is z, a, r, and a step's output is read at its action. So a step's first
        token is the previous step's reward, which belongs to the previous step's episode.
        """
        latent, action = self.embed_latent(z), self.embed_action(actions)
        if self.embed_reward is None:
            tokens = latent + action
        else:
            reward = self.embed_reward(previous_rewards[..., None].to(z.dtype))
            tokens = torch.stack([reward, latent, action], dim=2).flatten(1, 2)
            token_ids = [previous_episode_ids, episode_ids, episode_ids]
            episode_ids = torch.stack(token_ids, dim=2).flatten(1)
        hidden: Tensor = self.transformer(tokens, episode_ids, cache)
        return hidden

    def predict(self, hidden: Tensor) -> Prediction:
        features = F.silu(hidden)
        return Prediction(
            LatentDistribution(self.latent_head(features), self.latent),
            self.reward_head(features),
            self.discount_head(features),
        )
