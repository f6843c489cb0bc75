# Every target does its own set-up, in a virtual environment inside the checkout.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PY := $(BIN)/python
PIP := $(PY) -m pip
export PATH := $(BIN):$(PATH)

C_SOURCES := $(shell find csrc -type f)
C_FILES := $(shell find arena benchmarks csrc examples tests -type f \
	\( -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \))

.PHONY: demo test test-c test-threads test-downloads verify lint format bench clean setup

demo: setup  ## train a small GPT; TEXT=file trains on your own text
	$(PY) examples/train_gpt.py $${TEXT:+"$$TEXT"}

test: setup-test test-c
	$(PY) -m pytest -n auto --maxprocesses 8

# $(call c_tests,folder,CMake options)
c_tests = cmake -S csrc -B build/$(1) -G Ninja -DPINARENA_TESTS=ON -DPINARENA_WERROR=ON \
	-DCMAKE_C_FLAGS=-O1 $(2) && cmake --build build/$(1) && \
	ctest --test-dir build/$(1) --output-on-failure

test-c: $(VENV)/.tools
	$(call c_tests,asan,-DPINARENA_SANITIZE=address$(comma)undefined)

test-threads: $(VENV)/.tools
	$(call c_tests,tsan,-DPINARENA_SANITIZE=thread)

test-downloads: setup-test setup-examples setup-peers
	$(PY) -m pytest -m download

verify: setup-peers
	set -e; for harness in gradcheck oracle parity ulp invariance; do \
		$(PY) -m graph.verify $$harness; done

lint: setup-lint
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(C_FILES)

format: setup-lint
	ruff check --fix .
	ruff format .
	clang-format -i $(C_FILES)

bench: setup-bench
	$(PY) benchmarks/train_step.py

clean:
	rm -rf build dist reports $(VENV)

comma := ,
setup: $(VENV)/.built

# setup-NAME also installs the extra NAME of pyproject.toml.
setup-%: $(VENV)/.extra-% setup
	@:

$(VENV)/.tools: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet --upgrade pip
	$(PIP) install --quiet 'scikit-build-core>=0.11' 'cffi>=1.17' 'numpy>=2' cmake ninja
	touch $@

$(VENV)/.built: $(VENV)/.tools $(C_SOURCES)
	$(PIP) install --quiet --no-build-isolation --editable .
	touch $@

.PRECIOUS: $(VENV)/.extra-%
$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	$(PIP) install --quiet --no-build-isolation --editable '.[$*]'
	touch $@

include $(wildcard mk/*.mk)
