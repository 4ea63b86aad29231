import csv
import io
import json
import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from results.synthetic_runs import make_atari_run, make_fall_episode, make_goal_episode, make_run
from ridgeline.common import published_scores
from ridgeline.errors import InputError
from ridgeline.results.formats import format_result_tables
from ridgeline.results.labels import make_run_labels
from ridgeline.results.tables import make_result_tables
from ridgeline.results.text_tables import make_text_tables
from ridgeline_console.rendering.style import RenderStyle
from ridgeline_console.rendering.tables import ResultsTable

NAMES = ["=1+1", "<b>", "a_b%", "[x](y)|*z*", "\\input{x}$", "\x1b[31m", "@cmd", "-1+1", "[red]"]


def make_pitch_runs(root, scores):
    return [
        make_run(root, score, {"env.pitch": pitch}, seed=seed)
        for pitch, seeds in scores.items()
        for seed, score in enumerate(seeds)
    ]


def make_paper_study(root, factors=(0.99, 1.01)):
    return [
        make_atari_run(
            root, method, game, score * factor, seed=seed, dataset=game * (method != "twm")
        )
        for game, methods in published_scores.load_semantic_exploration_scores().items()
        for method, score in methods.items()
        for seed, factor in enumerate(factors)
    ]


def get_cells(text_table):
    return {text_row.label: list(map(str, text_row.cells)) for text_row in text_table.rows}


def render_table(text_table, width):
    console = Console(width=width, file=io.StringIO())
    console.print(ResultsTable(text_table, RenderStyle()))
    return console.file.getvalue()


def test_the_path_table_has_mean_standard_deviation_and_seed_count(root):
    runs = [
        make_run(root, evaluation_episodes=[make_goal_episode(), make_goal_episode()], seed=0),
        make_run(root, evaluation_episodes=[make_goal_episode(), make_fall_episode(1, 1)], seed=1),
        make_run(root, seed=2, state="failed"),
    ]
    (text_table,) = make_text_tables(make_result_tables(runs))
    assert text_table.headings == ["score", "progress", "goal rate", "n"]
    assert get_cells(text_table) == {
        "study": ["2.50 ± 1.41", "80.0 ± 28.3", "0.750 ± 0.354", "2/3, 1 failed"]
    }


@pytest.mark.parametrize(
    ("scores", "winners", "note"),
    [
        ({0: [0, 0.1, 0.2], -45: [3, 3.1, 3.2]}, ["-45"], "Best"),
        ({0: [0, 1, 2], -45: [1, 2, 3]}, [], "pitch=-45 leads pitch=0 by 1.00"),
        ({0: [0], -45: [1000]}, [], "two seeds"),
        ({0: [1, 1], -45: [1, 1]}, [], "No best score"),
        # The lead over the second group is significant, but not that over the high-variance third.
        ({0: [-5, 0, 5], -30: [2, 2, 2.1], -45: [3, 3, 3.1]}, [], "leads pitch=0"),
    ],
)
def test_a_group_is_marked_best_only_if_its_lead_is_significant(root, scores, winners, note):
    (text_table,) = make_text_tables(make_result_tables(make_pitch_runs(root, scores)))
    assert [text_row.label for text_row in text_table.rows if text_row.cells[0].is_best] == winners
    assert note in " ".join(text_table.footnotes)


def test_scores_on_different_courses_are_not_compared(root):
    runs = [
        make_run(root, score + seed / 100, {"env.course": course}, seed=seed)
        for course, score in (("5", 1), ("50", 6))
        for seed in range(3)
    ]
    assert make_result_tables(runs)[0].leader_comparisons == []


def test_rows_and_columns_can_be_chosen_and_never_pool(root):
    runs = [
        make_run(root, pitch + lr, {"env.pitch": pitch, "agent.lr": lr})
        for pitch in (10, 20)
        for lr in (0.1, 0.2)
    ]
    (by_pitch,), (by_lr,) = (
        make_text_tables(make_result_tables(runs, **{k: ["PITCH"]})) for k in ("rows", "columns")
    )
    assert by_pitch.headings == ["lr=0.1", "lr=0.2", "n"]
    assert get_cells(by_pitch) == {"10": ["10.10", "10.20", "1"], "20": ["20.10", "20.20", "1"]}
    assert get_cells(by_lr) == {"0.1": ["10.10", "20.10", "1"], "0.2": ["10.20", "20.20", "1"]}
    with pytest.raises(InputError, match="Did you mean 'pitch'"):
        make_result_tables(runs, rows=["pich"])
    with pytest.raises(InputError, match="both"):
        make_result_tables(runs, rows=["lr"], columns=["agent.lr"])


def test_the_papers_scores_give_the_papers_normalised_means(root):
    (table,) = json.loads(format_result_tables(make_result_tables(make_paper_study(root)), "json"))
    means = {row["method"]: row["mean"] for row in table["normalised"]}
    expected = {"twm": 0.1046, "bc": 0.0578, "twm-bc": 0.1056, "twm-bc-pca": 0.1584}
    assert means == pytest.approx(expected, abs=0.0001)


def test_published_scores_are_listed_with_their_source(root):
    scores, normalised, comparisons = make_text_tables(make_result_tables(make_paper_study(root)))
    assert scores.headings == ["Alien", "DemonAttack", "MsPacman", "n"]
    assert get_cells(scores)["twm-bc-pca [d]"][0] == "1174.5 ± 16.6 *"
    assert get_cells(scores)["TWM (Robine et al.)"] == ["674.6", "350.2", "1588.4", ""]
    assert any("Tatsumatsu" in text_row.section for text_row in scores.rows)
    assert "With 2 runs on a game, these intervals are too narrow." in normalised.footnotes
    assert get_cells(comparisons)["twm-bc-pca over bc"] == ["1.000", "undecided"]


def test_the_table_says_when_our_demonstrations_are_not_the_papers(root):
    for dataset, expected in (("", True), ("dqn-replay-alien", False)):
        cloning = {"agent.cloning.enabled": True, "agent.cloning.dataset": dataset}
        scores, _ = make_text_tables(
            make_result_tables([make_atari_run(root, "bc", "Alien", 1, cloning)])
        )
        assert any("our own teacher" in note for note in scores.footnotes) == expected


def test_with_three_runs_a_game_a_large_lead_is_significant(root):
    *_, comparisons = make_text_tables(make_result_tables(make_paper_study(root, (0.99, 1, 1.01))))
    assert get_cells(comparisons)["twm-bc-pca over bc"][1] == "better"
    assert [
        row[1] for name, row in get_cells(comparisons).items() if name == "twm over twm-bc"
    ] == ["undecided"]


def test_a_method_that_lacks_a_game_gets_no_aggregate(root):
    runs = [make_atari_run(root, "whole", game, 500) for game in ("Alien", "MsPacman")]
    runs += [make_atari_run(root, "part", "Alien", 9000)]
    _, normalised = make_text_tables(make_result_tables(runs))
    assert get_cells(normalised)["part"][0] == "- (1/2 games)"


@pytest.mark.parametrize("width", [40, 80, 200])
def test_no_number_is_truncated_at_any_width(root, width):
    runs = [
        *make_paper_study(root),
        make_atari_run(root, "twm", "Alien", None, seed=2, state="failed"),
    ]
    for text_table in make_text_tables(make_result_tables(runs)):
        text = render_table(text_table, width)
        assert max(map(len, text.splitlines())) <= width
        for cell in (cell for text_row in text_table.rows for cell in text_row.cells):
            assert cell.text in text
            assert cell.detail in text
        if width >= 80:  # one block, so every heading is on the first line
            assert all(heading in text.splitlines()[1] for heading in text_table.headings)


@pytest.fixture
def special_name_tables(root):
    return make_result_tables([make_run(root, -1.5, variant=name) for name in NAMES])


def test_names_are_escaped_in_csv(special_name_tables):
    rows = list(csv.DictReader(io.StringIO(format_result_tables(special_name_tables, "csv"))))
    assert [row["group"] for row in rows][:3] == ["'=1+1", "<b>", "a_b%"]
    assert not any(row[key][0] in "=+-@" for row in rows for key in ("group", "preset"))
    assert {row["score"] for row in rows} == {"-1.5"}


def test_names_are_escaped_in_markdown(special_name_tables):
    tokens = MarkdownIt().enable("table").parse(format_result_tables(special_name_tables, "md"))
    first_cells = [
        tokens[i + 2].children for i, token in enumerate(tokens) if token.type == "tr_open"
    ]
    assert {child.type for cell in first_cells for child in cell} == {"text"}
    labels = ["".join(child.content for child in cell) for cell in first_cells[1:]]
    assert labels[:4] == NAMES[:4]


def test_names_are_escaped_in_latex(special_name_tables):
    text = format_result_tables(special_name_tables, "latex")
    assert r"a\_b\% &" in text
    assert r"\textless{}b\textgreater{} &" in text
    assert r"\input" not in text
    assert not re.search(r"^[\[*]|(?<!\\)[%_]|\x1b", text, re.MULTILINE)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_without_any_package(root, tmp_path):
    names = ["a_b% $^$ ~{x}\\ #&", "[1] *", "<b>|é", '--x `q` "r"']
    runs = [make_atari_run(root, name, "Alien", 400 + n, seed=n) for name in names for n in (0, 1)]
    tables = format_result_tables(make_result_tables(runs), "latex")
    document = rf"\documentclass{{article}}\begin{{document}}{tables}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    process = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True)
    assert process.returncode == 0, process.stdout


def test_names_are_escaped_in_a_terminal(special_name_tables):
    text = render_table(make_text_tables(special_name_tables)[0], 80)
    assert "[red]" in text
    assert "\x1b" not in text


def test_a_study_with_a_rerecorded_dataset_has_one_row_per_method_and_dataset(root):
    variants = [("twm", "", 0), ("bc", "old", 0), ("twm-bc", "old", 0), ("twm-bc", "new", 1)]
    runs = [
        make_atari_run(root, method, game, 500, seed=seed, dataset=data and data + game)
        for method, data, seed in [*variants, ("twm-bc-pca", "new", 0)]
        for game in ("Alien", "MsPacman")
    ]
    scores, aggregates, _ = make_text_tables(make_result_tables(runs))
    rows = ["twm", "bc data=1", "twm-bc data=1", "twm-bc data=2", "twm-bc-pca data=2"]
    for text_table in (scores, aggregates):
        ours = [text_row for text_row in text_table.rows if not text_row.section]
        assert [text_row.label.removesuffix(" [d]") for text_row in ours] == rows
        assert all(cell.text not in ("", "-") for text_row in ours for cell in text_row.cells)
    assert any("got different ones" in note for note in scores.footnotes)


@pytest.mark.parametrize("format", ["md", "latex"])
def test_small_scores_and_long_floats_keep_their_significant_digits(root, format):
    runs = [
        make_run(root, score * (1 + seed / 10), {"agent.lr": lr}, seed=seed)
        for lr, score in {4.003444477940388e-05: 7.6e-05, 0.0123456789: 8e-05}.items()
        for seed in (0, 1)
    ]
    text = format_result_tables(make_result_tables(runs), format)
    assert "lr=0.01235 leads lr=4.003e-05 by 4.2e-06" in text
    assert re.search(r"4\.003e-05 . 8\.0e-05 \S+ 5\.4e-06", text)


def test_rounded_labels_stay_distinct(root):
    values = (0.12345671, 0.12345682, 0.9999999123)
    runs = [make_run(root, 1, {"agent.discount": value}) for value in values]
    expected = ["discount=0.1234567", "discount=0.1234568", "discount=0.9999999"]
    assert [group.label for group in make_result_tables(runs)[0].groups] == expected
    assert list(make_run_labels(runs).values()) == expected
