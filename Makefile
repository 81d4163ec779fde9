PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check-cuda lint benchmark

demo: .venv/ready
	$(BIN)/python examples/finetune.py $(ARGS)

test: .venv/ready
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

check-cuda: .venv/ready
	$(BIN)/python tests/gpu/compile_kernels.py sm_80 sm_90
	TORCHSPILL_SIMULATE=1 $(BIN)/python -m pytest --numprocesses 2 tests/gpu $(ARGS)
	$(BIN)/python benchmarks/gpu.py --tiny

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/ready
	$(BIN)/python benchmarks/train.py $(ARGS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
