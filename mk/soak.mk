.PHONY: soak
soak: setup-test setup-peers setup-wgpu setup-cuda  ## SKIP=large leaves out the part that needs 18 GiB
	cmake -S csrc -B build/soak -G Ninja -DPINARENA_TESTS=ON -DCMAKE_BUILD_TYPE=Release
	cmake --build build/soak --target arena_random
	build/soak/arena/arena_random 100000000 1
	PYTHONPATH=tests:examples $(PY) -m soak --skip $(SKIP)
	$(PY) benchmarks/growth.py
