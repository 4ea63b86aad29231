import subprocess
import sys

from results.synthetic_runs import make_atari_run, make_run
from ridgeline.results.groups import find_caveats, group_runs, group_runs_by_label
from ridgeline.results.labels import diff_settings, make_run_labels
from ridgeline.runs.run import list_runs, read_run


def test_a_run_is_labelled_by_what_differs_within_its_study(root):
    for pitch in (0.0, -30.0):
        for seed in (0, 1):
            make_run(root, 1, {"env.pitch": pitch, "checkpoint.seconds": seed + 1}, seed=seed)
    make_run(root, 1, {"agent.lr": 0.1}, study="alone")
    labels = list(make_run_labels(list_runs(root)).values())
    assert labels == ["pitch=0", "pitch=0", "pitch=-30", "pitch=-30", ""]


def test_manually_tuned_runs_are_labelled_by_their_changed_setting(root):
    changes = [{}, {"agent.lr": 0.1}, {"agent.envs": 3}, {"env.pitch": 0.0}, {"agent.rollout": 2}]
    runs = [make_run(root, 1, change) for change in changes]
    expected = ["lr=0.1", "envs=3", "pitch=0", "rollout=2"]
    assert list(make_run_labels(runs).values()) == ["", *expected]
    assert [group.label for group in group_runs(runs)] == ["study", *expected]


def test_a_swept_preset_replaces_its_settings_in_the_label(root):
    runs = [
        make_atari_run(root, method, game, 1, {"agent.cloning.enabled": method == "twm-bc"})
        for method in ("twm", "twm-bc")
        for game in ("Alien", "MsPacman")
    ]
    labels = list(make_run_labels(runs).values())
    assert labels == ["twm Alien", "twm MsPacman", "twm-bc Alien", "twm-bc MsPacman"]


def test_a_run_outside_a_preset_sweep_is_labelled_by_its_study(root):
    runs = [make_run(root, 1, variant=name) for name in ("fast", "slow")]
    runs += [make_run(root, 1, study=name, seed=1) for name in ("fast", "other")]
    counts = {group.label: group.seed_count_text for group in group_runs(runs)}
    assert counts == {"fast": "n=2", "slow": "n=1", "other": "n=1"}


def test_settings_that_vary_together_are_all_named(root):
    runs = [make_run(root, 1, {"env.pitch": p, "agent.lr": lr}) for p, lr in ((0, 0.1), (9, 0.2))]
    assert [group.label for group in group_runs(runs)] == ["pitch=0 lr=0.1", "pitch=9 lr=0.2"]
    assert diff_settings([run.flat for run in runs]) == {
        "env.pitch": ["0", "9"],
        "agent.lr": ["0.1", "0.2"],
    }


def test_studies_with_many_differences_are_labelled_by_name(root):
    other = {"agent.lr": 0.1, "agent.envs": 3, "agent.rollout": 3, "steps": 5}
    runs = [make_run(root, 1, study="plain"), make_run(root, 1, other, study="tuned")]
    assert [group.label for group in group_runs(runs)] == ["plain", "tuned"]


def test_any_other_setting_separates_groups(root):
    base = make_run(root, 1, variant="same")
    for change in ({"steps": 7}, {"eval.episodes": 7}, {"agent.kind": "dqn"}, {"agent.workers": 9}):
        other = make_run(root, 1, change, seed=1, variant="same")
        assert len(group_runs([base, other])) == len(group_runs([other, base])) == 2
    newer = make_run(root, 1, seed=1, variant="same").directory
    newer.settings_file.write_text(f"unknown_key = 1\n{newer.settings_file.read_text()}")
    assert len(group_runs([base, read_run(newer.path)])) == 2
    other_device = make_run(root, 1, {"device": "cpu", "slurm.cpus": 9}, seed=1, variant="same")
    assert len(group_runs([base, other_device])) == 1


def test_different_datasets_separate_groups(root):
    runs = [
        make_run(root, 1, seed=0, dataset="aaaaaaaaaa"),
        make_run(root, 1, seed=1, dataset="bbbbbbbbbb"),
        make_run(root, seed=2, state="queued"),
    ]
    counts = {group.label: group.seed_count_text for group in group_runs(runs)}
    assert counts == {"data=1": "n=1", "data=2": "n=1/2, 1 queued"}


def test_datasets_of_different_requests_are_not_numbered(root):
    runs = [
        make_atari_run(
            root, "bc", game, 1, {"agent.cloning.frames": frames}, dataset=f"{game}{frames}"
        )
        for game in ("Alien", "Pong")
        for frames in (10, 20)
    ]
    assert not any("data" in group.values for group in group_runs(runs))


def test_a_seed_counts_once_by_its_newest_result(root):
    runs = [make_run(root, 9), make_run(root, 2), make_run(root, state="failed")]
    (group,) = group_runs(runs)
    assert [result.score for _, result in group.results] == [2]
    assert group.seed_count_text == "n=1"
    assert len(group_runs_by_label(runs, merge_seeds=False)) == 3


def test_seeds_without_a_final_result_are_shown_and_not_counted(root):
    runs = [make_run(root, 1, seed=seed) for seed in range(3)]
    runs += [make_run(root, seed=seed, state="failed") for seed in (3, 4)]
    assert group_runs(runs)[0].seed_count_text == "n=3/5, 2 failed"
    evaluated_but_paused = make_run(root, 99, seed=5, state="paused")
    assert (
        group_runs([*runs, evaluated_but_paused])[0].seed_count_text == "n=3/6, 2 failed, 1 paused"
    )


def test_code_that_differs_within_or_between_groups_is_flagged(root):
    codes = {0: ("a", "a"), 1: ("a", "b"), 2: ("c", "c"), 3: ("a", "a")}
    runs = [
        make_run(root, 1, {"env.pitch": pitch}, seed=seed, code=code)
        for pitch, pair in codes.items()
        for seed, code in enumerate(pair)
    ]
    assert list(find_caveats(group_runs(runs)).values()) == [[], ["code"], ["code"], []]


def test_demonstrations_other_models_and_another_budget_are_flagged(root):
    runs = [
        make_atari_run(root, "a", "Alien", 1),
        make_atari_run(root, "b", "Alien", 1, dataset="d"),
        make_atari_run(root, "c", "Alien", 1, {"agent.dynamics.layers": 2}),
        make_atari_run(root, "d", "Alien", 1, {"steps": 50_000}),
        make_atari_run(root, "e", "Alien", 1, {"agent.lean.enabled": True}),
    ]
    caveats = list(find_caveats(group_runs(runs)).values())
    assert caveats == [[], ["demonstrations"], ["smaller model"], ["budget"], ["own design"]]


def test_labels_groups_and_tables_import_no_numpy():
    check = "import sys, ridgeline.results.formats; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
