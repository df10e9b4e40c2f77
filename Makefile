PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
QUICK := not (hub or slow or sweep)
NATIVE := $(wildcard jaxformers/kernels/cpu/*.h jaxformers/kernels/cpu/*.cc) setup.py

# Without bytecode, each process that a test starts would parse the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all test-rest answers lint bench bench-serving gpu-check gpu-compile

demo: .venv/installed
	$(BIN)/python examples/demo.py

test: .venv/installed-dev
	$(PYTEST) --quick-compiler -m "$(QUICK)"

test-all: test test-rest

# First the docs, sanitizers, Arm emulator and long runs. Then real checkpoints, on the default compiler.
# ONLY narrows both by their markers.
test-rest: .venv/installed-dev
	$(PYTEST) --quick-compiler -m "(slow or sweep and not hub) and not optimized $(if $(ONLY),and ($(ONLY)))"
	$(PYTEST) -m "(optimized or hub and not slow) $(if $(ONLY),and ($(ONLY)))"

# Stores PyTorch's answers, for where it is not installed. For some tests only: make answers ARGS=tests/models
answers: .venv/installed-dev
	$(BIN)/pytest --quick-compiler -m "$(QUICK) or optimized and not hub" --record $(if $(ARGS),more $(ARGS),all)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Flags go in ARGS: make bench ARGS="--only gpt2 --dtypes int8"
bench: .venv/installed .venv-bench/installed $(if $(shell command -v cmake),.venv-llama/installed)
	$(BIN)/python -m benchmarks --peers .venv-bench/bin/python $(ARGS)

bench-serving: .venv/installed-dev $(if $(shell command -v cmake),.venv-llama/server)
	$(BIN)/python -m benchmarks.serving $(ARGS)

# Installs nothing, since a machine with a card may have no network: see docs/devices.md.
GPU_PYTHON ?= $(BIN)/python
gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu $(ARGS)

# Needs no card. The compiler lies apart from .venv, where JAX would look for a card at every start.
gpu-compile: .venv/installed .venv-cuda/installed
	PYTHONPATH=.venv-cuda $(BIN)/python -m benchmarks.gpu.compiled $(ARGS)

.venv-cuda/installed: .venv/installed
	jax=$$($(BIN)/python -c "import jax; print(jax.__version__)") && $(BIN)/pip install --quiet --upgrade --no-deps \
		--target $(@D) jax-cuda13-plugin==$$jax jax-cuda13-pjrt==$$jax "nvidia-cuda-nvcc==13.*" "nvidia-nvvm==13.*"
	touch $@

# Dependency groups need pip 25.1.
.venv/created .venv-bench/created:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	touch $@

.venv/installed: .venv/created pyproject.toml $(NATIVE)
	$(BIN)/pip install --quiet --editable ".[serve]"
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --no-compile --group dev
	touch $@

# OpenVINO and NNCF report their use through a package that they install but can run without.
.venv-bench/installed: .venv-bench/created pyproject.toml
	.venv-bench/bin/pip install --quiet --group bench
	.venv-bench/bin/pip uninstall --quiet --yes openvino-telemetry
	touch $@

.venv-llama/installed: | .venv/created
	benchmarks/build-llama $(BIN)/python $(@D)
	touch $@

.venv-llama/server: .venv-llama/installed
	benchmarks/build-llama-server $(@D)
	touch $@
