PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo docs test test-matrix test-cuda lint

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/demo.py

docs: install
	$(BIN)/python -m llmtune.cli.reference > docs/options.md

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

test-matrix: install
	$(BIN)/pytest --quiet -m matrix

test-cuda: install
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'There is no CUDA GPU here.'"
	$(BIN)/pytest --quiet -m cuda

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
