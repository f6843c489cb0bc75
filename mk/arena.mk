.PHONY: numpy-suite numpy-suite-quick bench-allocator embed-example

numpy-suite: setup-test ## NumPy's own tests, on its allocator and on a poisoned arena
	$(PY) tests/arena/numpy_suite.py

numpy-suite-quick: setup-test
	$(PY) tests/arena/numpy_suite.py --quick

bench-allocator: setup-bench ## The arena beside glibc, mimalloc, jemalloc and tcmalloc
	$(PY) benchmarks/allocator.py

embed-example: setup ## Build and run the C and C++ programs that embed the arena
	cmake -S examples/embed -B build/embed -DCMAKE_BUILD_TYPE=Release
	cmake --build build/embed
	build/embed/steps
	build/embed/containers
