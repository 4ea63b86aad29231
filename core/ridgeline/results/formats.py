"""Result tables as Markdown, LaTeX, CSV and JSON.

User text is escaped in each. CSV and JSON are not rounded.
"""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal

from ridgeline.common.sanitize import escape_control_characters
from ridgeline.results.records import (
    make_result_rows,
    make_table_json,
)
from ridgeline.results.tables import (
    ResultTable,
)
from ridgeline.results.text_tables import TableCell, TextTable, make_text_tables

ExportFormat = Literal["md", "csv", "json", "latex"]
FORMAT_SUFFIXES: dict[ExportFormat, str] = {
    "md": ".md",
    "csv": ".csv",
    "json": ".json",
    "latex": ".tex",
}

# An underscore inside a word is literal already, as is a bracket that no link follows.
_MARKDOWN_SPECIAL = re.compile(r"[\\`<>&|~$*]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")
_SPREADSHEET_FORMULA = re.compile(r"\s*[=+@]|\s*-(?![0-9.]*$)")
_UNESCAPED_TYPES = (type(None), float, int)
_MINUS = re.compile(r"(?<![\w+-])-(?=[0-9])")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
    | {"[": "{[}", "]": "{]}", "*": "{*}"}  # after \\ they would be read as its arguments
    | {"`": r"\`{}", '"': r'\texttt{"}'}  # else typeset as curly quotes
)
_LIGATURE = re.compile(r"(?<=[-'])(?=[-'])")
_INDENT = re.compile(r"^  ")


def format_result_tables(
    tables: Sequence[ResultTable], format: ExportFormat, *, all_published: bool = False
) -> str:
    """Return the contents of a file in `format`, ending in a newline."""
    if format == "json":
        records = [make_table_json(table, all_published) for table in tables]
        return json.dumps(records, indent=2) + "\n"
    if format == "csv":
        return format_csv(
            [row for table in tables for row in make_result_rows(table, all_published)]
        )
    return "\n".join(
        format_text_table(text_table, format)
        for text_table in make_text_tables(tables, all_published=all_published)
    )


def format_text_table(text_table: TextTable, format: ExportFormat) -> str:
    """Format a table that has only text cells, such as the settings diff."""
    if format in ("md", "latex"):
        return format_markdown(text_table) if format == "md" else format_latex(text_table)
    rows = {
        text_row.label: dict(zip(text_table.headings, map(str, text_row.cells), strict=True))
        for text_row in text_table.rows
    }
    if format == "json":
        return json.dumps(rows, indent=2) + "\n"
    return format_csv({text_table.label_heading: label} | row for label, row in rows.items())


def format_csv(rows: Iterable[dict[str, Any]], keys: Sequence[str] = ()) -> str:
    """Format `rows` under a header of `keys`, which defaults to every key in `rows`.

    Text that a spreadsheet would evaluate as a formula is prefixed with `'`.
    """
    if not keys:
        rows = list(rows)
        keys = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_escape_csv, keys))
    writer.writerows(
        [
            cell if isinstance(cell, _UNESCAPED_TYPES) else _escape_csv(str(cell))
            for cell in map(row.get, keys)
        ]
        for row in rows
    )
    return text.getvalue()


def format_markdown(text_table: TextTable) -> str:
    def format_row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    def format_cell(cell: TableCell) -> str:
        text = _escape_markdown(cell.text)
        text = f"**{text}** \\*" if cell.is_best else text
        return f"{text} {_escape_markdown(cell.detail)}".strip()

    column_count = len(text_table.headings)
    lines = [f"**{_escape_markdown(text_table.title)}**", ""]
    lines += [
        format_row(map(_escape_markdown, [text_table.label_heading, *text_table.headings])),
        "|---|" + "--:|" * column_count,
    ]
    for section, rows in itertools.groupby(text_table.rows, lambda row: row.section):
        if section:
            lines.append(format_row([f"*{_escape_markdown(section)}*", *[""] * column_count]))
        lines += [
            format_row([_escape_markdown(row.label), *map(format_cell, row.cells)]) for row in rows
        ]
    return (
        "\n".join([*lines, *(f"\n{_escape_markdown(note)}" for note in text_table.footnotes)])
        + "\n"
    )


def format_latex(text_table: TextTable) -> str:
    """Return a `table` environment that requires no LaTeX package."""

    def format_row(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    def format_cell(cell: TableCell) -> str:
        text = _escape_latex(cell.text)
        text = rf"\textbf{{{text}}}$^*$" if cell.is_best else text
        if cell.detail:  # stacked, as inline details would overflow the page
            stacked = rf"{text}\\{_escape_latex(cell.detail)}"
            return r"\begin{tabular}[t]{@{}r@{}}" + stacked + r"\end{tabular}"
        return text

    column_count = len(text_table.headings)
    lines = [r"\begin{table}", r"\centering\footnotesize\setlength{\tabcolsep}{4pt}"]
    lines += [rf"\begin{{tabular}}{{l{'r' * column_count}}}", r"\hline"]
    lines.append(format_row(map(_escape_latex, [text_table.label_heading, *text_table.headings])))
    for section, rows in itertools.groupby(text_table.rows, lambda row: row.section):
        lines.append(r"\hline")
        if section:
            heading = rf"\emph{{{_escape_latex(section)}}}"
            lines.append(format_row([rf"\multicolumn{{{column_count + 1}}}{{l}}{{{heading}}}"]))
        lines += [
            format_row([_escape_latex(row.label), *map(format_cell, row.cells)]) for row in rows
        ]
    caption = _escape_latex(" ".join([f"{text_table.title}.", *text_table.footnotes]))
    lines += [r"\hline", r"\end{tabular}", rf"\caption{{{caption}}}", r"\end{table}"]
    return "\n".join(lines) + "\n"


@functools.lru_cache  # a run's id repeats in each of its episode rows
def _escape_csv(text: str) -> str:
    text = escape_control_characters(text)
    return f"'{text}" if _SPREADSHEET_FORMULA.match(text) else text


def _escape_markdown(text: str) -> str:
    return _INDENT.sub("&emsp;", _MARKDOWN_SPECIAL.sub(r"\\\g<0>", escape_control_characters(text)))


def _escape_latex(text: str) -> str:
    escaped = _LIGATURE.sub(
        "{}", _MINUS.sub("$-$", escape_control_characters(text).translate(_LATEX_ESCAPES))
    )
    return _INDENT.sub(r"\\quad{}", escaped)
