MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
MINUTES ?= 10

BIN := .venv/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep ^GPU)

.PHONY: run check test test-servers test-background lint resolve soak client-wheel

# The greeter is the server's child, and leaves if the server does.
run: export HEADRACE_HTTP_PORT ?= 8000
run: .venv/serving
	@$(BIN)/python deploy/greet.py & exec $(BIN)/headrace serve "$(MODEL)"

# These mostly compute. The others watch servers and clocks, so they run one at a time, and beside
# them only BACKGROUND, at the lowest priority.
COMPUTING := tests/gpu tests/worker
BACKGROUND := tests/worker/kernels tests/scheduler/sim

# The emulator and real servers take most of the whole suite's time.
SLOW := tests/deploy tests/e2e tests/gpu tests/promises tests/worker/kernels

check: lint
	OMP_NUM_THREADS=1 HEADRACE_SIM_SEEDS=500 $(BIN)/pytest --numprocesses 2 -m "not slow" \
		$(addprefix --ignore ,$(SLOW))

test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 $(COMPUTING) $(addprefix --ignore ,$(BACKGROUND))
	$(MAKE) --jobs 2 --output-sync --keep-going test-servers test-background

test-servers: .venv/testing
	$(BIN)/pytest $(addprefix --ignore ,$(COMPUTING) $(BACKGROUND))

test-background: .venv/testing
	OMP_NUM_THREADS=1 nice -n 19 $(BIN)/pytest $(BACKGROUND)

lint: .venv/testing
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
ifeq ($(shell command -v buf),)
	@echo "buf is not installed, so the .proto file is not checked"
else
	buf lint proto
	buf breaking proto --against proto/promised.binpb
endif

# Reads only the packages' metadata, so it needs no GPU and no gigabytes.
resolve: .venv/testing
	$(BIN)/uv pip compile --quiet --extra cuda --python-version 3.12 \
		--python-platform x86_64-manylinux_2_35 pyproject.toml | grep -E '^(flashinfer|torch|triton)'

soak: .venv/testing
	$(BIN)/python -m tests.soak "$(MODEL)" --minutes $(MINUTES)

client-wheel: $(BIN)/python
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist ./client
	@ls dist/headrace_client-*.whl

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/serving: pyproject.toml | $(BIN)/python
	$(if $(GPU),,$(BIN)/pip install torch==2.13.0)
	$(BIN)/pip install --editable ".$(if $(GPU),[cuda])"
	touch $@

.venv/testing: .venv/serving
	$(BIN)/pip install --quiet --editable ".[test$(if $(GPU),,,emulator)]"
# Tests pack matrices with the first two, and read TRL's chat templates. That needs none of their
# dependencies or compiled parts, so any Python will do.
	$(BIN)/pip install --quiet --upgrade --target .venv/packers --no-deps --only-binary :all: \
		--python-version 3.11 --platform manylinux2014_x86_64 \
		autoawq==0.2.7.post3 auto-gptq==0.7.1 trl==1.20.0
	touch $@
