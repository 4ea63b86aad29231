"""The manual's pages, and their fenced code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

REPOSITORY = Path(__file__).parents[2]
PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


class CodeBlock(NamedTuple):
    language: str
    text: str

    @property
    def file_name(self):
        """`experiments.toml` for TOML, the name in a Python block's first comment, or None."""
        if self.language == "toml":
            return "experiments.toml"
        match = re.match(r"# (\w+\.py)\n", self.text)
        return match[1] if match and self.language == "python" else None


def read_code_blocks(page):
    matches = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [CodeBlock(*match) for match in matches]


def write_example_files(page):
    """Write the modules and presets of `page` to the working directory."""
    for block in read_code_blocks(page):
        if block.file_name:
            with Path(block.file_name).open("a") as file:
                file.write(block.text)
