.PHONY: wheel test-install test-versions test-versions-quick test-aarch64 test-asan
.PHONY: build-aarch64 test-bits golden-hashes test-released test-released-quick

wheel: $(VENV)/.extra-release ## dist/ gets the sdist, and a manylinux wheel for the Python of $(VENV)
	$(PY) mk/build_wheel.py

test-install: setup-peers wheel ## Installs the wheel, the sdist and from git; needs qemu-user and micromamba
	$(PY) tests/install/packages.py

test-released: setup-test setup-peers setup-examples setup-mpi ## Release 0.1's programs; it downloads
	$(PY) -m pytest -n auto --maxprocesses 8 tests/released/programs.py tests/released/test_*.py

test-released-quick: setup-test setup-peers
	$(PY) -m pytest -m 'not slow' tests/released/programs.py

test-versions: tools ## Installs and tests on each Python; needs Clang and micromamba
	$(PY) tests/install/versions.py

test-versions-quick: tools
	$(PY) tests/install/versions.py --quick

test-aarch64 test-bits: export QEMU_LD_PREFIX ?= /usr/aarch64-linux-gnu
build-aarch64: tools
	@hash aarch64-linux-gnu-gcc qemu-aarch64 || \
		{ echo 'install gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user' >&2; exit 1; }
	$(call c_build,aarch64,-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 -DCMAKE_C_FLAGS=-DIN_QEMU)

test-aarch64: build-aarch64 ## The C tests, with NEON kernels, in QEMU
	$(call c_tests,aarch64)
	$(PY) tests/install/machine_code.py build/aarch64

# $(call same_bits,vector bytes) builds only the generic x86-64 kernels, with FMA, and checks them.
# No other build shares these objects, so a precompiled header does more for it than a cache.
same_bits = cmake -S csrc -B build/fma$(1) -G Ninja -DPINARENA_TESTS=ON -DPINARENA_AVX2=OFF \
	-DPINARENA_VECTOR_BYTES=$(1) -DCMAKE_C_FLAGS='-Og -mfma' -DCMAKE_C_COMPILER_LAUNCHER= \
	-DPINARENA_WERROR=$(PINARENA_WERROR) && cmake --build build/fma$(1) --target launch_server && \
	$(PY) tests/install/same_bits.py $(1) build/fma$(1)/kernels/launch_server
# `make test` checks the widths that this CPU has, and these are the others.
VECTOR_BYTES ?= 16 $(shell grep -qs avx512f /proc/cpuinfo || echo 64)

test-bits: setup-test setup-cuda build-aarch64 ## The golden hashes on other vector widths, NEON and emulated CUDA
	$(foreach bytes,$(VECTOR_BYTES),$(call same_bits,$(bytes)) &&) true
	$(PY) tests/install/same_bits.py 16 qemu-aarch64 build/aarch64/kernels/launch_server
	$(PY) tests/install/same_bits.py --emulated-cuda

golden-hashes: setup
	$(PY) tests/install/same_bits.py --write

# Runs Python tests on sanitized modules; TESTS=tests/kernels picks others. A compiled step's
# workspace is one block, so a stray access within it is not seen. It adds the extension modules to
# the build of test-c, so the kernels are compiled once for both.
test-asan: setup-test setup-cuda
	$(call c_build,asan,$(ASAN) -DPINARENA_PYTHON=ON -DPython_EXECUTABLE=$(PY))
	$(PY) tests/install/sanitized.py build/asan $(TESTS)
