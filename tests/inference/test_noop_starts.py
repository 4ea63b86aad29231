import json

import pytest

from ridgeline.common.published_scores import list_published_results
from ridgeline.errors import InputError
from ridgeline.settings.validation import validate_nested_settings


def test_eval_noops_vary_the_episodes_of_a_deterministic_policy(ridgeline):
    changes = ["env.game=Alien", "env.sticky=0", "env.time_limit=20", "steps=0", "eval.episodes=4"]
    changes += ["agent.envs=1", "agent.width=16", "agent.test_epsilon=0"]
    (run,) = json.loads(ridgeline("run", "dqn", "--json", *(f"--set={c}" for c in changes)).stdout)
    evaluation = json.loads(ridgeline("eval", run["id"], "--set=eval.noops=30", "--json").stdout)
    assert run["result"]["distinct_episodes"] == 1 < evaluation["distinct_episodes"]
    assert evaluation["changes"] == {"eval.noops": 30}


def test_eval_noops_are_rejected_outside_atari():
    with pytest.raises(InputError, match=r"eval\.noops applies only to"):
        validate_nested_settings({"eval": {"noops": 30}}, "preset")


def test_published_scores_with_noop_starts_are_labelled():
    results = list_published_results(["Alien"], all_published=True)
    labelled = [result.name.split()[0] for result in results if "eval.noops" in result.source]
    assert labelled == ["DreamerV3", "BBF"]
