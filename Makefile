PYTHON ?= python3
BIN := .venv/bin
# A GPU machine may have the libraries already, and no network to make a .venv with.
GPU_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
SIZE ?= full
REPORT ?= build/gpu-report

.PHONY: install demo docs test test-matrix test-cuda test-fake-cuda gpu-report ppo-peer lint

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

test-cuda:
	$(GPU_PYTHON) -c "import torch; assert torch.cuda.is_available(), 'There is no CUDA GPU here.'"
	$(GPU_PYTHON) -m pytest --quiet -m cuda --ignore tests/evaluation/test_benchmarks.py  # it needs lm-eval

# Fake CUDA tensors need a CUDA build of torch, but no GPU. This is the oldest torch that is supported.
build/torch-2.11/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(@D)/bin/pip install --quiet --disable-pip-version-check --constraint $(@D)/constraints.txt \
		torch==2.11.0 pytest --editable '.[quantization]'
	touch $@

# That torch's Triton has an interpreter that fails with today's numpy, so Liger is left to `make test`.
test-fake-cuda: build/torch-2.11/installed
	$(<D)/bin/pytest --quiet -m 'not cuda' -k 'not liger' tests/cuda tests/kernels/test_kernels.py

gpu-report:
	$(GPU_PYTHON) evaluation/gpu_report.py $(PARTS) --size $(SIZE) --out $(REPORT)

# The last trl that has PPO, for the report's ppo part. This is its only download.
ppo-peer: build/ppo-peer/trl
build/ppo-peer/trl:
	$(GPU_PYTHON) -m pip install --quiet --disable-pip-version-check --no-deps --target $(@D) trl==1.12.0

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
