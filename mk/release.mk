.PHONY: test-install test-versions test-versions-quick test-aarch64 test-asan

test-install: setup-release
	$(PY) tests/install/packages.py

test-versions: tools
	$(PY) tests/install/versions.py

test-versions-quick: tools
	$(PY) tests/install/versions.py --quick

test-aarch64: export QEMU_LD_PREFIX ?= /usr/aarch64-linux-gnu
test-aarch64: tools
	@hash aarch64-linux-gnu-gcc qemu-aarch64 || \
		{ echo 'install gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user' >&2; exit 1; }
	$(call c_build,aarch64,-DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_C_COMPILER=aarch64-linux-gnu-gcc \
		-DCMAKE_CROSSCOMPILING_EMULATOR=qemu-aarch64 -DCMAKE_C_FLAGS=-DIN_QEMU)
	$(call c_tests,aarch64)
	$(PY) tests/install/machine_code.py build/aarch64

# It adds the extension modules to the build of test-c, so the kernels are compiled once for both.
test-asan: setup-test setup-cuda
	$(call c_build,asan,$(ASAN) -DPINARENA_PYTHON=ON -DPython_EXECUTABLE=$(PY))
	$(PY) tests/install/sanitized.py build/asan $(TESTS)
