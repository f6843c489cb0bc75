.PHONY: test-gpu bench-gpu setup-gpu

# OFFLINE=1 is for a machine that reaches no package registry. It builds the checkout into $(PYTHON),
# which must have the packages of pyproject.toml's build system, dependencies and `cuda` extra.
# test-gpu also needs pytest, pytest-xdist and PyTorch there, and bench-gpu needs PyTorch.
ifdef OFFLINE
GPU_PY := $(PYTHON)
setup-gpu:
	$(GPU_PY) -m pip install --quiet --no-index --no-build-isolation --editable .
else
GPU_PY := $(PY)
# PyTorch comes before CuPy, since a CUDA build of it pins NVIDIA's libraries.
setup-gpu: setup-test setup-bench setup-cuda
endif

test-gpu bench-gpu: SHELL := bash
test-gpu bench-gpu: .SHELLFLAGS := -o pipefail -c
test-gpu bench-gpu: export PYTHONUNBUFFERED := 1

# A kernel that never ends stops its worker after half an hour, and xdist starts another.
GPU_PYTEST := -m pytest -n auto --maxprocesses 8 --dist worksteal --max-worker-restart 1000 \
	--continue-on-collection-errors --durations 20 --junitxml reports/test-gpu.xml \
	-o faulthandler_timeout=1800 -o faulthandler_exit_on_timeout=true

# It checks the golden hashes, and then runs the tests even if those fail. A skipped test fails.
# The harnesses have NVRTC compile thousands of programs, so for a first answer add
# ARGS="-m 'not slow and not download and not sanitized'".
test-gpu: setup-gpu ## The CUDA engine on a real GPU; with none, it fails. ARGS go to pytest
	mkdir -p reports && rm -f reports/*.json reports/test-gpu.*
	$(GPU_PY) -c 'import graph; graph.Builder(engine="cuda")' # says what is missing
	$(GPU_PY) -m graph.verify bits --engine cuda 2>&1 | tee reports/test-gpu.txt; bits=$$?; \
	PINARENA_TEST_GPU=1 PINARENA_NO_SKIPS=1 $(GPU_PY) $(GPU_PYTEST) $(ARGS) 2>&1 | \
		tee -a reports/test-gpu.txt; tests=$$?; \
	echo "exit status of the golden hashes: $$bits, and of the tests: $$tests"; \
	exit $$((bits || tests))

bench-gpu: setup-gpu ## Beside a CUDA build of PyTorch, and CuPy's pool. ARGS go to train_step.py
	mkdir -p reports
	$(GPU_PY) benchmarks/train_step.py --engine cuda $(ARGS) | tee reports/bench-gpu.md
