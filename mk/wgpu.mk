.PHONY: test-wgpu verify-wgpu

# Both need a Vulkan driver, and fail without one. Debian's mesa-vulkan-drivers has one for any CPU.
test-wgpu: setup-test setup-wgpu ## The wgpu device and engine
	$(PY) -c 'import graph; graph.Builder(engine="wgpu")' # says what is missing
	$(PY) -m pytest -n auto --maxprocesses 8 -m wgpu tests/wgpu tests/device_engines \
		tests/arena/test_device_interface.py

verify-wgpu: setup-wgpu ## Every op on the wgpu engine, under four harnesses
	set -e; for harness in parity ulp gradcheck invariance; do \
		$(PY) -m graph.verify $$harness --engine wgpu --dtype float32; done
