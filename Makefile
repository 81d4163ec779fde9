PYTHON ?= python3
BIN := .venv/bin
LLAMA ?= .venv/llama
CONDA ?= micromamba
STAND_IN := $(BIN)/python tests/gpu/stand_in
KERNEL_TESTS := $(addprefix tests/unit/,ops/test_byte_cast.py ops/test_linear.py ops/test_quantize.py \
	ops/test_rms_norm.py quant/test_codecs.py quant/test_qtensor.py quant/test_grouped_op.py \
	quant/test_rounding.py)
# With inline checks and full debug information, the unrolled kernels take minutes each to build.
SANITIZERS := -g1 -fsanitize=address,undefined -fno-sanitize-recover=all \
	--param asan-instrumentation-with-call-threshold=0

.PHONY: demo test check-samples check-cuda check-emulated check-8bit check-llama-cpp sanitize lint benchmark

demo: .venv/ready
	$(BIN)/python examples/finetune.py $(ARGS)

test: .venv/ready
	$(BIN)/python -m compileall -q torchspill  # Once, not in each process that a test starts.
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(ARGS)

check-samples: .venv/ready
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal tests/samples $(ARGS)

check-cuda: .venv/ready
	$(BIN)/python tests/gpu/compile_kernels.py sm_80 sm_90
	$(STAND_IN) -m pytest --numprocesses 2 --dist worksteal tests/gpu $(ARGS)
	$(STAND_IN) benchmarks/gpu.py --tiny

# qemu is sent whole operands, so it cannot show that some are not read.
check-emulated: .venv/ready
	for each in avx512 avx512_vnni neon_dot; do EMULATED=$$each $(BIN)/python -m pytest -p emulated \
		--numprocesses 2 $(KERNEL_TESTS) -k "not (neon_dot and not_read)" $(ARGS) || exit; done

# In a folder of their own, as transformers imports torchao wherever it finds it.
check-8bit: .venv/ready
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target .venv/8bit bitsandbytes torchao optimum-quanto
	PYTHONPATH=.venv/8bit $(BIN)/python -m pytest tests/eight_bit $(ARGS)

check-llama-cpp: .venv/ready $(LLAMA)/ready
	LLAMA=$(LLAMA) $(BIN)/python -m pytest tests/llama_cpp_check $(ARGS)

# Prebuilt, with llama.cpp's tools. Its converter imports two packages that torchspill does not need.
$(LLAMA)/ready: | .venv/ready
	$(CONDA) create --yes --prefix $(abspath $(LLAMA)) --channel conda-forge 'llama.cpp=*=cpu*' llama-cpp-python=0.3.16
	$(BIN)/python -m pip install --quiet --target $(LLAMA)/converter mistral-common==1.8.3 sentencepiece
	touch $@

# Python is not built with the sanitizers, so they are loaded first, and its leaks are not looked for.
sanitize: .venv/ready
	THOROUGH=1 CXX="g++ $(SANITIZERS)" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest --numprocesses 2 --dist worksteal $(KERNEL_TESTS) -k "not (reference or compiled_ or dense_weight or whole_torch)" $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/ready
	$(BIN)/python benchmarks/train.py $(ARGS)

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) torch==2.13.0
	$(BIN)/python -m pip install --quiet $(PIP_OPTIONS) --editable ".[dev]"
	touch $@
