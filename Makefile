PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test bench docs

demo: .venv/.installed
	$(BIN)/ridgeline run demo --console

# One process more than there are cores, since many tests wait on Slurm or on a terminal.
test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/pytest -n $$(($$(nproc) + 1)) --maxprocesses 8 --dist worksteal -q -rs

# ONLY="a3c console" selects by name prefix; ONLY=--help lists them.
bench: .venv/.installed-dev
	$(BIN)/python benchmarks $(ONLY)

docs: .venv/.installed
	$(BIN)/python scripts/settings_reference.py > docs/settings.md

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/.installed
