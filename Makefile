# Each target makes .venv, and installs the extra that it needs, the first time.
PYTHON ?= python3
BIN := .venv/bin
# With worksteal a file's tests mostly stay in one worker, where they share compiled programs.
# Without bytecode, every process that a test starts would compile qcc's source again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q -n auto --dist worksteal --durations 20

.PHONY: demo chat example test test-slow test-models test-ci install-ci lint bench bench-gpu

demo: .venv/core.installed
	$(BIN)/python examples/quick_layer.py

chat: .venv/llm.installed
	$(BIN)/qcc chat HuggingFaceTB/SmolLM2-135M-Instruct --weights Q8_0

example: .venv/examples.installed
	$(BIN)/python examples/minilm_feed_forward.py
	$(BIN)/python examples/minilm_int4.py
	$(BIN)/python examples/minilm_search.py
	$(MAKE) -C examples/c_model PYTHON=$(CURDIR)/$(BIN)/python
	$(MAKE) -C examples/c_chat PYTHON=$(CURDIR)/$(BIN)/python
	$(BIN)/python examples/speak.py build/speech.wav
	$(MAKE) -C examples/c_speak PYTHON=$(CURDIR)/$(BIN)/python
	$(BIN)/python examples/classify_image.py
	$(BIN)/python examples/retrieval.py
	$(BIN)/python examples/torch_linear.py
	$(BIN)/python examples/dask_cluster.py

test: .venv/dev.installed
	$(PYTEST) -m "not slow"

test-slow: .venv/dev.installed .venv/torch-tests.installed .venv/gpu-peers.installed
	$(PYTEST) -m slow

test-models: .venv/dev.installed .venv/models.installed
	$(PYTEST) -m "not slow" tests/frontend/onnx/test_exports.py tests/torch/test_architectures.py \
	    tests/llm/test_transformers.py tests/llm/test_transformers_prompts.py

# The three targets above in one run, which collects once and shares its fixtures.
test-ci: install-ci
	$(PYTEST) -m "not (slow and models)"

install-ci: .venv/ci.installed .venv/gpu-peers.installed

lint: .venv/dev.installed .venv/torch-tests.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright
	$(BIN)/lint-imports

bench: .venv/bench.installed
	$(BIN)/python -m benchmarks

bench-gpu: .venv/gpu-bench.installed
	$(BIN)/python -m benchmarks.gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

# What an extra includes is not installed again.
INCLUDED := core
.venv/models.installed: INCLUDED := core torch-tests
.venv/ci.installed: INCLUDED := core dev torch-tests models

.venv/%.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.$(if $(filter core,$*),,[$*])'
	touch $@ $(INCLUDED:%=.venv/%.installed)
