"""The `cuda` extra has the headers that CuPy needs, and we call the driver as cuda.h declares."""

import ctypes
import importlib.metadata
import re
import subprocess
import tomllib

import pytest
from support.processes import ROOT

from arena.devices import cuda_driver, cuda_slab
from graph.engines.cuda import driver

cupy = pytest.importorskip("cupy")

NAMES = {
    name: value
    for module in (cuda_driver, cuda_slab, driver)
    for name, value in vars(module).items()
}

# Two functions are called alike if their arguments are pointers, or integers of the same sizes.
PRELUDE = """
#include <cstdio>
#include <cuda.h>
#include <string_view>
#include <tuple>
#include "arena_cuda.h"

template <typename T> constexpr char kind = std::is_pointer_v<T> ? 'p' : '0' + sizeof(T);
template <typename... T> constexpr char kinds[] = {kind<T>..., 0};
template <typename R, typename... T> std::string_view shape(R (*)(T...)) { return kinds<R, T...>; }
#define SHAPE(function) shape((std::decay_t<decltype(function)>)nullptr)
template <int n, typename R, typename... T>
std::tuple_element_t<n, std::tuple<T...>> argument(R (*)(T...));

#define QUOTE(name) #name
#define EXPANDED(name) std::string_view(QUOTE(name))
"""


def folder_of(header):
    """Among the packages that the extra names, and not in a toolkit that the machine may have."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in project["optional-dependencies"]["cuda"]:
        for path in importlib.metadata.files(re.match(r"[\w-]+", requirement)[0]):
            if path.parts[-2:] == ("include", header):
                return path.locate().parent
    pytest.fail(f"no package of the cuda extra has {header}")


def test_cupy_can_compile_its_own_kernels_with_the_extra_alone():
    source = """
        #include <cupy/carray.cuh>
        #include <cupy/bfloat16.cuh>
        #include <cupy/float16.cuh>
        extern "C" __global__ void widen(const float16 *x, float *y) { *y = *x; }
    """
    core = cupy._core.core
    # In CuPy 14.0 the options have the folders already.
    add_folders = getattr(core, "add_cupy_include_dirs", tuple)
    options = add_folders(core.assemble_cupy_compiler_options(()))
    options += "-arch=sm_90", "--device-as-default-execution-space", f"-I{folder_of('cuda_fp16.h')}"
    binary, _ = cupy.cuda.compiler._NVRTCProgram(source, method="cubin").compile(options)
    assert b"widen" in binary


def facts_of_function(name, arguments):
    def kind(it):
        is_pointer = it in (ctypes.c_void_p, ctypes.c_char_p) or hasattr(it, "contents")
        return "p" if is_pointer else str(ctypes.sizeof(it))

    yield f'SHAPE({name}) == "4{"".join(map(kind, arguments))}"'
    for n, it in enumerate(arguments):
        if hasattr(it, "contents"):
            yield f"sizeof(*argument<{n}>({name})) == {ctypes.sizeof(it._type_)}"


def facts_of_struct(name, struct):
    yield f"sizeof({name}) == {ctypes.sizeof(struct)}"
    for field, kind in struct._fields_:
        yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
        yield f"sizeof({name}::{field}) == {ctypes.sizeof(kind)}"


def facts():
    for name, arguments in driver.PROTOTYPES.items():
        yield from facts_of_function(name, arguments)
    for name in cuda_slab.FUNCTIONS:
        yield f"SHAPE({name}) == SHAPE(cuda_slab::{name})"
    for name in (*driver.PROTOTYPES, *cuda_slab.FUNCTIONS):  # it is the current version
        yield f'EXPANDED({name.removesuffix("_v2")}) == "{name}"'
    yield from facts_of_struct("cuda_slab", cuda_slab.SlabContext)
    for name, value in NAMES.items():
        if name.startswith("CU") and isinstance(value, type):
            yield from facts_of_struct(name, value)
        elif name.startswith(("CU_", "CUDA_ERROR_")):
            yield f"(uintptr_t){name} == {value}"


def test_prototypes_structs_and_constants_are_those_of_cuda_h(tmp_path):
    # A cast of a pointer is no constant expression, so the program is run.
    checks = "".join(f'if (!({it})) puts(R"#({it})#");\n' for it in facts())
    source = f"{PRELUDE}\nint main() {{\n{checks}}}"
    folders = [f"-I{it}" for it in (folder_of("cuda.h"), ROOT / "csrc" / "bindings")]
    command = ["g++", "-std=c++17", *folders, "-o", tmp_path / "check", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    untrue = subprocess.run([tmp_path / "check"], capture_output=True, text=True, check=True).stdout
    assert untrue == ""
