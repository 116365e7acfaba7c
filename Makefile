PYTHON ?= python3
BIN := .venv/bin
CPP := $(wildcard csrc/*.h csrc/*.cpp csrc/kernels/*)

.PHONY: demo test lint format

demo: .venv/.built
	$(BIN)/python examples/proofread.py

test: lint
	$(BIN)/pytest

lint: .venv/.built .venv/.dev
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/python tools/methods_table.py --check
	$(BIN)/clang-format --dry-run --Werror $(CPP) benchmarks/*.cpp
	ls csrc/kernels/*.cpp csrc/*.cpp | xargs -n 1 -P 4 $(BIN)/clang-tidy --quiet -p build

format: .venv/.built .venv/.dev
	$(BIN)/python tools/methods_table.py
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP) benchmarks/*.cpp

# Dependency groups need pip 25.1.
.venv/.tools: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --group build
	touch $@

.venv/.built: .venv/.tools CMakeLists.txt $(CPP)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation \
		--config-settings build-dir=build --editable .
	touch $@

.venv/.dev: .venv/.tools
	$(BIN)/pip install --quiet --group dev
	touch $@

.NOTPARALLEL:
