"""Building, running and comparing tiny agents."""

import torch

from ridgeline.agents.base import Context
from ridgeline.agents.twm.agent import TWM
from ridgeline.agents.twm.model import Networks
from ridgeline.settings.presets import PresetRegistry
from ridgeline.settings.sweeps import expand_runs

SHORT_RUN = {"steps": 60, "agent.prefill": 40, "agent.pretrain": 160, "agent.updates_per_step": 0.5}


def make_settings(presets, changes=None):
    return expand_runs(PresetRegistry(), presets.split(), changes)[0].settings


def make_agent(changes=None, presets="twm tiny path", dataset=None):
    return TWM(make_settings(presets, SHORT_RUN | (changes or {})), Context(dataset=dataset))


def make_networks(changes=None, actions=3):
    torch.manual_seed(0)
    return Networks(make_settings("twm tiny", changes).agent, 1, actions).eval()


def run_to_end(agent):
    """Advance until the run finishes, and return every `Progress`."""
    reports = [agent.advance()]
    while not reports[-1].finished:
        reports.append(agent.advance())
    return reports


def advance_until(agent, phase):
    """Advance through the first unit of work of `phase`."""
    while agent.advance().phase != phase:
        pass
    return agent


def resume_into(agent, fresh):
    """Load a snapshot of `agent` into `fresh`, with its replay in two blocks."""
    snapshot = agent.save()
    start, stop, read = snapshot.replay
    middle = (start + stop) // 2
    fresh.load_weights(snapshot.weights)
    fresh.load(snapshot.training, [(a, read(a, b)) for a, b in ((start, middle), (middle, stop))])
    agent.close()
    return fresh


def are_weights_equal(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[k], other[k]) for k in one)


def get_weights(agent, prefix):
    return {name: w for name, w in agent.model.copy_weights().items() if name.startswith(prefix)}
