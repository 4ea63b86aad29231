import csv
import re
from xml.etree import ElementTree

import lxml.html
import numpy as np
import pytest
from PIL import Image

from results.synthetic_runs import (
    HOST,
    make_atari_run,
    make_fall_episode,
    make_goal_episode,
    make_run,
)
from ridgeline.errors import InputError
from ridgeline.results.export import export_results
from ridgeline.results.falls import pool_evaluation_falls
from ridgeline.results.formats import format_result_tables
from ridgeline.results.metric_history import read_interval_scores
from ridgeline.results.output_directory import OutputDirectory
from ridgeline.results.report.page import write_report
from ridgeline.results.tables import make_result_tables
from ridgeline.runs.run import list_runs

NAMES = ["=1+1", "<b>", "a_b% $^$"]
SECRETS = [HOST, "alice", "/home", "10.1.2.3", "big-gpus"]
PRIVATE = {
    "start_from": "/home/alice/runs/first",
    "env.addresses": ["10.1.2.3:9000"],
    "slurm.partition": "big-gpus",
}


def make_private_study(root):
    """Make runs with special characters in names, private settings and a path in an error."""
    episodes = [make_fall_episode(1.4, 0.5, step) for step in range(500, 100_000, 500)] + [
        make_goal_episode(100_000)
    ]
    for name in NAMES:
        for seed in (0, 1):
            evaluations = [make_goal_episode()] * (1 + seed) + [
                make_fall_episode(0.5, 6.4, pitches=[0, None, -40 - seed])
            ]
            make_run(
                root, None, PRIVATE, variant=name, study="<i>", seed=seed,
                evaluation_episodes=evaluations,
                episodes=episodes, name=f"{name}{seed}",
            )  # fmt: skip
    error_message = f"/home/alice is full on {HOST}"
    make_run(root, None, PRIVATE, variant=NAMES[0], seed=2, state="failed", message=error_message)
    make_run(root, 1, PRIVATE | {"start_from": "/home/alice"}, variant=NAMES[0])
    return list_runs(root)


def find_leaks(directory):
    texts = [
        path.read_bytes() + path.name.encode() for path in directory.rglob("*") if path.is_file()
    ]
    # Images are embedded as base64, which can contain any short word by chance.
    contents = re.sub(rb"base64,[^\"]*", b"", b"\n".join(texts))
    return [word for word in [*SECRETS, str(directory.parent)] if word.encode() in contents]


def make_report(runs, output_directory):
    return write_report(runs, OutputDirectory(output_directory, "report"), print, play=False)


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    runs = make_private_study(directory / "runs")
    evaluations = [{"step": step, "test_score": step / 100} for step in (5000, 10_000)]
    logs = {"metrics": evaluations, "episodes": [{"step": 900, "score": 50}]}
    runs += [
        make_atari_run(
            directory / "runs", method, game, 400 + seed, {"eval.every": 5000}, seed=seed, **logs
        )
        for method in ("twm", "twm-bc")
        for game in ("Alien", "MsPacman")
        for seed in (0, 1)
    ]
    return make_report(runs, directory / "out")


def test_a_report_has_each_figure_and_table_in_each_format(page):
    figures = ["path-curves", "path-bars", "path-falls", "path-gaze"]
    figures += ["atari-curves", "atari-tests", "atari-bars", "atari-normalised"]
    for name in figures:
        assert np.asarray(Image.open(page.parent / f"figures/{name}.png")).std() > 10
        assert ElementTree.parse(page.parent / f"figures/{name}.svg").getroot().tag.endswith("svg")
    for name in ("path", "falls", "atari", "normalised", "improvement"):
        assert {p.suffix for p in page.parent.glob(f"tables/{name}.*")} == {".csv", ".md", ".tex"}
    assert len(lxml.html.parse(page).xpath("//img")) == len(figures)


def test_the_page_is_self_contained(page):
    links = [link for _, _, link, _ in lxml.html.parse(page).getroot().iterlinks()]
    assert links
    assert all(link.startswith(("data:", "#")) for link in links)


def test_names_are_escaped_on_the_page(page):
    document = lxml.html.parse(page)
    labels = [cell.text_content() for cell in document.xpath("//th[@scope='row']")]
    assert all(any(label.startswith(name) for label in labels) for name in NAMES)
    assert document.findtext(".//h1").startswith("<i>")
    assert not document.xpath("//script | //i | //th//b")


def test_the_raw_episodes_average_to_each_runs_score(page):
    episodes, runs = (
        list(csv.DictReader((page.parent / f"tables/{name}.csv").read_text().splitlines()))
        for name in ("episodes", "runs")
    )
    counted = [run for run in runs if run["counted"] == "True"]
    assert (len(runs), len(counted)) == (16, 15)
    for run in counted:
        scores = [float(row["score"]) for row in episodes if row["run"] == run["run"]]
        assert np.mean(scores) == pytest.approx(float(run["score"]))


def test_a_report_leaks_no_user_or_machine_details(page):
    assert find_leaks(page.parent) == []
    assert "first-" not in page.read_text() and "path-" in page.read_text()


def test_manually_tuned_runs_have_the_same_short_labels_everywhere(root, tmp_path):
    changes = [{}, {"agent.lr": 0.1}, {"agent.envs": 3}, {"env.pitch": 0.0}, {"agent.rollout": 2}]
    runs = [
        make_run(root, None, change, evaluation_episodes=[make_fall_episode(0.5, 6.4)])
        for change in changes
    ]
    scores, falls, *_ = lxml.html.parse(make_report(runs, tmp_path / "out")).xpath("//table")
    labels = ["study", "lr=0.1", "envs=3", "pitch=0", "rollout=2"]
    assert scores.xpath("tbody//th/text()") == falls.xpath("thead//span/text()") == labels


def test_a_second_report_replaces_the_first_and_nothing_else(root, tmp_path):
    output_directory = tmp_path / "out"
    output_directory.mkdir()
    (output_directory / "notes.txt").write_text("mine")
    make_report([make_run(root, state="failed")], output_directory)
    make_report([make_atari_run(root, "twm", "Alien", None, state="failed")], output_directory)
    assert (output_directory / "tables/atari.md").exists()
    assert not (output_directory / "tables/path.md").exists()
    assert (output_directory / "notes.txt").read_text() == "mine"
    (tmp_path / "index.html").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        make_report(list_runs(root), tmp_path)
    assert (tmp_path / "index.html").read_text() == "mine"


def test_exported_results_rebuild_the_tables_and_figures(root, tmp_path):
    runs = make_private_study(root)
    export_results(runs, OutputDirectory(tmp_path / "kept", "results"))
    assert find_leaks(tmp_path / "kept") == []
    copies = list_runs(tmp_path / "kept")
    assert len(make_result_tables(copies)[0].groups) == len(make_result_tables(runs)[0].groups) == 4
    runs, copies = runs[:-1], copies[:-1]  # the last has a path in its label
    for output_format in ("md", "json"):
        assert format_result_tables(
            make_result_tables(copies), output_format
        ) == format_result_tables(make_result_tables(runs), output_format)
    assert pool_evaluation_falls(copies) == pool_evaluation_falls(runs)
    exported, original = (
        read_interval_scores(run.directory, 10_000) for run in (copies[0], runs[0])
    )
    np.testing.assert_allclose(exported, original, rtol=1e-5)
