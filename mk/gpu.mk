.PHONY: test-gpu bench-gpu

GPU_TESTS := $(addprefix tests/cuda/,test_gate.py test_kernels.py test_engine.py test_warm_calls.py)

test-gpu: setup-test setup-cuda ## The CUDA engine on a real GPU; with none, it fails
	rm -f reports/*.json
	$(PY) -c 'import graph; graph.Builder(engine="cuda")' # says what is missing
	PINARENA_TEST_GPU=1 PINARENA_NO_SKIPS=1 $(PY) -m pytest $(GPU_TESTS) tests/arena/test_device.py
	$(PY) -m graph.verify bits --engine cuda

bench-gpu: setup-bench setup-cuda ## Beside PyTorch and CuPy's pool; PyTorch must be a CUDA build
	$(PY) benchmarks/train_step.py --engine cuda
