PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-install lint bench bench-all

demo: $(VENV)/.demo
	$(BIN)/python -m examples.demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q --durations=10

test-slow: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m slow

test-install: $(VENV)/.dev
	$(BIN)/python -m pytest -q -m install

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(BENCH_OPTIONS)

bench-all: bench
	$(BIN)/python -m pip install --quiet --editable '.[training]'
	$(BIN)/python -m benchmarks monte_carlo train_ --training --nodes 1 2 4 --out benchmark-results/paper
	$(BIN)/python -m benchmarks sixteen --training --out benchmark-results/sixteen
	for name in dask_jobs spark_jobs queries profile_cost whatif_accuracy service_scale service_memory \
		core_scale classic report_scale page_scale; do \
		$(BIN)/python -m benchmarks.$$name > benchmark-results/$$name.json || exit; done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[ray]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@
