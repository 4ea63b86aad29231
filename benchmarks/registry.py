"""Every benchmark, in execution order."""

from typing import NamedTuple

from baselines import SB3, WANDB


class Benchmark(NamedTuple):
    function: str
    """`module:function` in this directory. It takes a `BenchmarkContext`, and yields rows."""
    seconds: int
    """Its approximate duration on two idle cores."""
    description: str
    baselines: tuple[str, ...] = ()


BENCHMARKS = {
    "simulator": Benchmark("simulator:measure_simulator", 15, "frame rate and compile time"),
    "a3c-path": Benchmark("a3c:measure_path", 85, "against A2C; two workers; a whole run", (SB3,)),
    "a3c-atari": Benchmark("a3c:measure_atari", 65, "against A2C and the emulator", (SB3,)),
    "a3c-16-cores": Benchmark("a3c:measure_many_cores", 70, "16 workers against one"),
    "agents": Benchmark("agents:measure_agents", 70, "the other agents on each environment"),
    "twm-update": Benchmark(
        "twm_update:measure_twm_update", 35, "one update at the published size"
    ),
    "twm-gpu": Benchmark("gpu:measure_if_available", 480, "each variant, if there is a GPU"),
    "launching": Benchmark(
        "scheduling:measure_launch_latency", 15, "to the first step, by each interface"
    ),
    "queueing": Benchmark(
        "scheduling:measure_queueing", 25, "100 and 1,000 runs, and idle CPU use"
    ),
    "pause-resume": Benchmark(
        "scheduling:measure_pause_and_resume", 50, "pausing and resuming, by command and console"
    ),
    "checkpoints": Benchmark(
        "checkpoints:measure_checkpoints", 35, "writing and reading a replay buffer"
    ),
    "evaluating": Benchmark("playback:measure_evaluation", 35, "`eval` on the path and on Atari"),
    "watching": Benchmark("playback:measure_playback", 25, "`watch`, steering and report videos"),
    "recording-rate": Benchmark("recording:measure_recording_rate", 45, "each bundled teacher"),
    "recording-command": Benchmark(
        "recording:measure_record_command", 30, "`data record`, and reading back"
    ),
    "importing": Benchmark("dataset_import:measure_import", 40, "DQN Replay and RL Unplugged"),
    "cloning": Benchmark(
        "cloning:measure_cloning", 35, "samples per second, from small and large data"
    ),
    "pca": Benchmark("cloning:measure_pca", 10, "fitting the noise's components"),
    "results-studies": Benchmark("results:measure_studies", 45, "10, 100 and 1,000 runs"),
    "results-curves": Benchmark("results:measure_curves", 10, "a million rows"),
    "console-opening": Benchmark("console:measure_startup", 45, "to the first chart", (WANDB,)),
    "console-keys": Benchmark(
        "console:measure_key_latency", 45, "with 1,000 runs, and a million rows"
    ),
    "console-live": Benchmark("console:measure_live_updates", 85, "watching three runs", (WANDB,)),
    "minecraft": Benchmark("malmo:measure_malmo", 20, "against the fake Malmo server"),
}
