"""Real workers, and the real playback subprocess of the Watch page."""

import itertools
import re

import msgspec
import numpy as np
import pytest

from ridgeline import api
from ridgeline.common.playback_messages import PlaybackFrame, PlaybackRequest, Steering
from ridgeline.common.subprocess_rpc import SubprocessCall
from ridgeline.runs.run import list_runs
from ridgeline.scheduler.run_control import resume_runs
from scheduler.harness import find_test_processes, wait_until
from tui.screens import match_absent, match_cursor_row, match_in_order, press_and_wait

TINY_PRESET = """
[tiny-study]
extends = ["a3c"]
steps = 100_000_000
eval.episodes = 4
agent.workers = 1
"""


def get_modification_times(run):
    return {path: path.stat().st_mtime_ns for path in run.directory.path.rglob("*")}


def start_playback(run):
    return SubprocessCall(
        "ridgeline.inference.playback_server:serve_playback", run=str(run.directory.path)
    )


def iter_frames(playback, requests):
    """The initial frame, then one frame for each request."""
    frames = (msgspec.convert(item, PlaybackFrame) for item in playback if isinstance(item, dict))
    yield next(frames)
    for request in requests:
        playback.send(request)
        yield next(frames)


def test_launch_pause_watch_resume_and_results(root, open_console, tmp_path):
    (tmp_path / "experiments.toml").write_text(TINY_PRESET)
    terminal = open_console()
    press_and_wait(terminal, "n", "$ ridgeline run tiny-study")
    press_and_wait(terminal, "g", match_cursor_row("running"))
    terminal.wait_for(re.compile(r"[⠁-⣿].* of [\d,]+ fell|[⠁-⣿].*% fell", re.DOTALL).search)
    press_and_wait(terminal, "p", "‖ paused")
    (run,) = list_runs(root)
    modification_times = get_modification_times(run)

    press_and_wait(terminal, "w", match_in_order("episode 1", "value", "forward", "%"))
    assert "▀" in terminal.text
    assert re.search("[↑→↓←]", "\n".join(terminal.text.split("\n")[1:-1]))
    (playback_process,) = find_test_processes("inference.playback_server")
    assert playback_process.nice() == 19
    press_and_wait(terminal, "+++", "episode 2")
    press_and_wait(terminal, " ", "halted")
    press_and_wait(terminal, "1", "STATE")
    wait_until(lambda: not find_test_processes("inference.playback_server"))
    assert get_modification_times(run) == modification_times

    with start_playback(run) as playback:
        steps = (
            frame.checkpoint_step
            for frame in iter_frames(playback, itertools.repeat(PlaybackRequest()))
        )
        assert next(steps) == run.step
        resume_runs([run], {"steps": run.step + 320})
        terminal.wait_for("over 4 evaluation episodes")
        assert next(step for step in steps if step != run.step) == run.step + 320

    (run,) = list_runs(root)
    score = rf"{run.result.score:.1f}|{run.result.score:.2f}"
    # A frame can arrive in several reads, so wait for the score as well as the title.
    press_and_wait(terminal, "t", re.compile(rf"evaluation results.*({score})", re.DOTALL))


def test_world_model_shows_predictions_and_malmo_runs_play_in_the_simulator(
    root, open_console, ridgeline
):
    ridgeline("run", "twm", "tiny", "path")
    (run,) = list_runs(root)
    settings_path = run.directory.settings_file
    settings_path.write_text(settings_path.read_text().replace('"simulator"', '"malmo"'))
    terminal = open_console("watch", run.id, size=(120, 36))
    terminal.wait_for(match_in_order("reality", "imagination +", "Playing in the simulator"))
    terminal.wait_for(re.compile(r"imagination \+[1-9]").search)
    press_and_wait(terminal, " ", "halted")
    press_and_wait(
        terminal,
        "p",
        match_in_order("component 1 of 8  +5σ", "fitted on its own rollouts", "clean", "steered"),
    )
    press_and_wait(
        terminal, "P<<<", match_in_order("component 8 of 8  +0σ", "changes 0% of actions")
    )
    press_and_wait(terminal, "0", match_absent("steered"))
    terminal.child.close(force=True)
    wait_until(lambda: not find_test_processes("inference.playback_server"))


def test_steering_uses_the_runs_components_and_changes_the_actions(root, ridgeline):
    # By default the tiny model encodes all frames identically, so its components have no variance.
    overrides = ["observation.standardise=true", "latent.variables=16", "latent.classes=16"]
    ridgeline(
        "run", "twm-bc-pca", "tiny", "path", *(f"--set=agent.{override}" for override in overrides)
    )
    (run,) = list_runs(root)
    requests = [PlaybackRequest(0, Steering(component, 0)) for component in range(8)]
    requests += [PlaybackRequest(0, Steering(0, strength)) for strength in (-200, 200)] + [
        PlaybackRequest(1, Steering(0, 1e6))
    ] * 20
    with start_playback(run) as playback:
        clean, *steered = iter_frames(playback, requests)
    zero_strength, (negative, positive), rollout = steered[:8], steered[8:10], steered[10:]

    metrics = api.metrics(run)
    variance_ratios = [frame.steering_effect.explained_variance_ratio for frame in zero_strength]
    assert variance_ratios == sorted(variance_ratios, reverse=True)
    assert sum(variance_ratios) == pytest.approx(metrics["explained_variance"][-1], abs=0.1)
    assert positive.steering_effect.noise_scale > 0
    assert all(frame.action_heads == clean.action_heads for frame in zero_strength)

    probabilities = np.array(
        [
            [(action.unsteered_probability, action.probability) for action in frame.action_heads[0]]
            for frame in (negative, positive)
        ]
    )
    assert negative.image == positive.image == clean.image
    assert probabilities[0, :, 0].tolist() == [
        action.probability for action in clean.action_heads[0]
    ]
    assert probabilities[0, :, 1].argmax() != probabilities[1, :, 1].argmax()
    assert positive.steering_effect.changed_action_fraction == pytest.approx(
        abs(np.diff(probabilities[1])).sum() / 2, abs=1e-6
    )
    assert all(
        action.taken == (action.probability > 0.5)
        for frame in rollout
        for action in frame.action_heads[0]
    )
    assert any(
        action.taken and action.unsteered_probability < 0.5
        for frame in rollout
        for action in frame.action_heads[0]
    )
