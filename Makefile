# Every target does its own set-up, in a virtual environment inside the checkout.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
PY := $(BIN)/python
PIP := $(PY) -m pip
# Off unless asked for, so that the new warnings of a newer compiler stop nobody.
PINARENA_WERROR ?= OFF
export PATH := $(BIN):$(PATH)

C_SOURCES := $(shell find csrc)
C_FILES := $(shell find arena benchmarks csrc examples tests -type f \
	\( -name '*.[ch]' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh' \))

.PHONY: demo test test-slow test-torch test-c test-threads test-many-threads test-downloads verify lint format bench clean tools setup
.NOTPARALLEL: # the targets share one environment, and each build uses every core

demo: setup-demo  ## train a small GPT; TEXT=file trains on your own text, in ENCODING=name
	$(PY) examples/train_gpt.py $${TEXT:+"$$TEXT"} $${ENCODING:+--encoding "$$ENCODING"}

# The folders that are left out have targets of their own.
FOLDERS := --ignore tests/torch_models --ignore tests/wgpu
QUICK_TESTS := -m 'not (slow or download or sanitized or wgpu)' $(FOLDERS)

test: setup-test test-c ## The memory page's tests also need chromium and chromium-driver
	$(PY) -m pytest -n auto --maxprocesses 8 $(QUICK_TESTS)

test-slow: setup-test ## The long sweeps. The page's also need firefox-esr and geckodriver
	$(PY) -m pytest -n auto --maxprocesses 8 -m 'slow and not wgpu' $(FOLDERS)

test-torch: setup-test setup-peers setup-mpi ## PyTorch models and op samples, beside eager mode
	$(PY) -m pytest -n auto --maxprocesses 8 tests/torch_models
	$(PY) -m pytest tests/torch_models/op_samples.py

# $(call c_build,folder,CMake options), then $(call c_tests,folder)
c_build = cmake -S csrc -B build/$(1) -G Ninja -DPINARENA_TESTS=ON $(2) \
	-DPINARENA_WERROR=$(PINARENA_WERROR) && cmake --build build/$(1)
c_tests = ctest --test-dir build/$(1) --output-on-failure --no-tests=error
# Sanitized builds are slow to compile, so they leave out the kernels that this CPU cannot run.
# ThreadSanitizer leaves out AVX-512 on any CPU, since all instruction sets share out work alike.
ASAN := -DCMAKE_C_FLAGS=-O1 -DPINARENA_SANITIZE=address,undefined \
	-DPINARENA_AVX512=$(shell grep -qs avx512f /proc/cpuinfo && echo ON || echo OFF)
TSAN := -DCMAKE_C_FLAGS=-O1 -DPINARENA_SANITIZE=thread -DPINARENA_AVX512=OFF

test-c: tools ## The C tests, under AddressSanitizer and UBSan
	$(call c_build,asan,$(ASAN))
	$(call c_tests,asan)

test-threads: tools ## The same, under ThreadSanitizer
	$(call c_build,tsan,$(TSAN))
	$(call c_tests,tsan)
	@# No sanitizer bears a fork among threads or a cap on memory, so the pool also runs without.
	$(CC) -O2 -pthread -Icsrc/kernels csrc/tests/kernels_pool.c csrc/kernels/pool*.c -lm -o build/pool
	build/pool

test-many-threads: setup-test ## the quick suite with 16 threads and with 64, however few the cores
	set -e; for threads in 16 64; do PINARENA_NUM_THREADS=$$threads $(PY) -m pytest -n auto \
		--maxprocesses 8 $(QUICK_TESTS); done

test-downloads: setup-test setup-examples setup-peers ## The tests that fetch a published model
	$(PY) -m pytest -m download

verify: setup-peers
	set -e; for harness in gradcheck oracle parity ulp invariance; do \
		$(PY) -m graph.verify $$harness; done
	set -e; for harness in oracle ulp invariance; do \
		$(PY) -m graph.verify $$harness --dtype bfloat16; done

lint: setup-lint
	ruff check .
	ruff format --check .
	mypy
	clang-format --dry-run --Werror $(C_FILES)

format: setup-lint
	ruff check --fix .
	ruff format .
	clang-format -i $(C_FILES)

bench: setup-bench  ## AGAINST=commit adds that commit to the contenders
	$(PY) benchmarks/train_step.py $${AGAINST:+--against "$$AGAINST"}

clean:
	rm -rf build dist reports $(VENV)

tools: $(VENV)/.tools
setup: $(VENV)/.built

# setup-NAME also installs the extra NAME of pyproject.toml.
setup-%: $(VENV)/.extra-% setup
	@:

# $(call install_listed,keys,more) installs that list of pyproject.toml, and keeps it as the target.
pyproject := __import__("tomllib").load(open("pyproject.toml", "rb"))
install_listed = $(PY) -c 'print(*$(pyproject)$(1), sep="\n")' > $@.txt && \
	$(PIP) install --quiet $(if $(CI),--no-compile) --requirement $@.txt $(2) && mv $@.txt $@

$(VENV)/.tools: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'pinarena needs Python 3.11 or later: name one with PYTHON=...' >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(PIP) install --quiet --upgrade pip
	$(call install_listed,["build-system"]["requires"],cmake ninja)

$(VENV)/.built: $(VENV)/.tools $(C_SOURCES)
	$(PIP) install --quiet --no-build-isolation --editable .
	touch $@

.PRECIOUS: $(VENV)/.extra-%
$(VENV)/.extra-%: $(VENV)/.tools
	$(call install_listed,["project"]["optional-dependencies"]["$*"])

include $(wildcard mk/*.mk)
