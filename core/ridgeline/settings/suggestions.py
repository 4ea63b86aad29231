"""Hints for unknown keys: the setting that another library's name or a misspelling refers to."""

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any

from ridgeline.settings.schema import get_agent_settings_type

STANDARD_NAMES = {
    "steps": "total_timesteps timesteps total_steps timesteps_total total_frames max_timesteps "
    "num_timesteps n_timesteps train_steps training_steps env_steps num_env_steps_sampled_lifetime",
    "seed": "random_seed rng_seed",
    "device": "cuda gpu use_gpu num_gpus accelerator platform",
    "start_from": "from_checkpoint init_from pretrained",
    "env.id": "env_id env_name gym_id",
    "env.time_limit": "max_episode_steps max_episode_length",
    "env.sticky": "repeat_action_probability action_repeat_probability sticky_actions",
    "env.lost_life_ends": "terminal_on_life_loss episodic_life",
    "env.noops": "noop_max",
    "eval.every": "eval_freq eval_every eval_interval evaluation_interval",
    "eval.episodes": "n_eval_episodes num_eval_episodes eval_eps evaluation_duration",
    "checkpoint.seconds": "save_freq save_every checkpoint_freq checkpoint_frequency",
    "agent.kind": "algo algorithm",
    "agent.lr": "learning_rate model_lr",
    "agent.anneal": "anneal_lr lr_schedule",
    "agent.discount": "gamma discount_factor",
    "agent.envs": "n_envs num_envs num_envs_per_env_runner num_envs_per_worker",
    "agent.workers": "n_workers num_workers num_processes num_env_runners num_rollout_workers",
    "agent.rollout": "n_steps num_steps rollout_fragment_length rollout_length t_max",
    "agent.entropy": "ent_coef entropy_coef entropy_coeff entropy_cost entropy_weight actent",
    "agent.value": "vf_coef vf_loss_coeff value_coef value_loss_coef",
    "agent.clip": "max_grad_norm grad_clip clip_grad_norm gradient_clip",
    "agent.stack": "n_stack frame_stack framestack stack_size",
    "agent.precision": "compute_dtype dtype mixed_precision",
    "agent.batch": "batch_size train_batch_size train_batch_size_per_learner minibatch_size",
    "agent.replay": "buffer_size replay_size replay.size replay_buffer_config.capacity",
    "agent.prefill": "learning_starts num_steps_sampled_before_learning_starts",
    "agent.update_every": "train_freq train_frequency train_every",
    "agent.target_every": "target_update_interval target_network_frequency "
    "target_network_update_freq",
    "agent.hold": "action_repeat",
}
"""By key, its names in Stable-Baselines3, CleanRL, RLlib and Dreamer, separated by spaces.

`AgentSettings.standard_names` has priority, for names whose key depends on the agent.
"""

_MIN_SIMILARITY = 0.75
_MAX_SUGGESTIONS = 3


def find_standard_key(name: str, values: Mapping[str, Any]) -> str | None:
    """Return the key that has the standard `name` for the agent that `values` select.

    The key may belong to another agent or environment. Tables before the name are ignored.
    """
    name = "." + name.lower().lstrip("-").replace("-", "_")
    for names_by_key in (get_agent_settings_type(values).standard_names, STANDARD_NAMES):
        for key, names in names_by_key.items():
            if any(name.endswith(f".{standard_name}") for standard_name in names.split()):
                return key
    return None


def find_similar_keys(name: str, keys: Collection[str]) -> list[str]:
    """Return the keys that `name` may be a misspelling of, best first; none if none is close.

    The last components are compared, because a shared table says little about the meaning.
    """
    if matches := [key for key in keys if _remove_separators(key) == _remove_separators(name)]:
        return matches
    table, _, leaf = name.rpartition(".")
    scores = {key: _compute_similarity(leaf, key.rpartition(".")[2]) for key in keys}
    best_score = max([_MIN_SIMILARITY, *scores.values()])
    matches = [key for key, score in scores.items() if score == best_score]
    in_table = [key for key in matches if key.rpartition(".")[0] == table]
    matches.sort(key=lambda key: -_compute_similarity(name, key))
    return in_table or matches[:_MAX_SUGGESTIONS]


def suggest_key(name: str, keys: Collection[str], values: Mapping[str, Any]) -> str:
    """Return a hint that names the `keys` that `name` may mean, or an empty string."""
    if standard_key := find_standard_key(name, values):
        matches = [standard_key] if standard_key in keys else []
    else:
        matches = find_similar_keys(name, keys)
    return f"Did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def _compute_similarity(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first[:100], second).ratio()


def _remove_separators(key: str) -> str:
    return re.sub(r"[\W_]", "", key)
