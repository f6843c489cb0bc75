.PHONY: soak
soak: setup-test
	cmake -S csrc -B build/soak -G Ninja -DPINARENA_TESTS=ON -DCMAKE_BUILD_TYPE=Release
	cmake --build build/soak --target arena_random
	build/soak/arena/arena_random 100000000 1
	PYTHONPATH=examples $(PY) tests/soak.py
