"""What a CUDA graph and the compiler need of an update, as far as a CPU can show it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from agents.twm.builders import are_weights_equal, make_agent, run_to_end

GPU_SETTINGS = {
    "steps": 40,
    "agent.pretrain": 0,
    "agent.precision": "bfloat16",
    "agent.fused_attention": True,
    "agent.imagination.horizon": 2,
    "agent.imagination.restart_below": 0.98,
    "agent.observation.patches": [],
    "agent.observation.size": 64,
    "agent.observation.channels": [2, 2, 2, 2],
}


def make_prefilled(changes):
    agent = make_agent(changes)
    run_to_end(agent)
    return agent, agent.training_state.learner


def run_update(update, learner, seed):
    torch.manual_seed(seed)
    return update(*map(torch.from_numpy, learner.sample_inputs(np.random.default_rng(seed))))


def test_the_whole_update_is_one_graph_that_can_be_replayed_on_other_data():
    """Tracing, like capturing, keeps the kernels and forgets the Python around them."""
    (plain, plain_learner), (traced, learner) = (
        make_prefilled(GPU_SETTINGS),
        make_prefilled(GPU_SETTINGS),
    )
    graph = run_update(
        make_fx(lambda starts, restarts: learner.update(starts, restarts)), learner, 0
    )
    run_update(plain_learner.update, plain_learner, 0)

    kernels = [node.target for node in graph.graph.nodes if hasattr(node.target, "tags")]
    reads_back = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    # Indexing is tagged so for masks; by whole numbers, as here, its shape is fixed.
    assert {k for k in kernels if reads_back & set(k.tags)} == {torch.ops.aten.index.Tensor}
    indexing = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor)
    assert {index.meta["val"].dtype for node in indexing for index in node.args[1]} == {torch.long}
    assert torch.ops.aten.lift_fresh_copy.default not in kernels  # no copy from the host either
    assert sum("fused_adam" in str(kernel) for kernel in kernels) == 4

    for seed in (1, 2):
        expected = run_update(plain_learner.update, plain_learner, seed)
        with torch.no_grad():  # the backward passes are kernels of the graph
            assert run_update(graph, learner, seed) == expected
    assert are_weights_equal(traced.model.copy_weights(), plain.model.copy_weights())


def test_the_compiled_parts_trace_whole_and_once():
    one_layer = GPU_SETTINGS | {"agent.dynamics.layers": 1}
    (plain, plain_learner), (compiled, learner) = (
        make_prefilled(one_layer | {"agent.compile": on}) for on in (False, True)
    )
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=backend):
        for seed in (0, 1):
            run_update(learner.update, learner, seed)
    for seed in (0, 1):
        run_update(plain_learner.update, plain_learner, seed)
    assert len(graphs) == 5
    assert are_weights_equal(compiled.model.copy_weights(), plain.model.copy_weights())


def test_the_gpu_benchmarks_check_can_be_rehearsed():
    script = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
    command = [sys.executable, script, "--toy", "--job", "check"]
    assert '"float32": 0.0,' in subprocess.run(command, capture_output=True, text=True).stdout
