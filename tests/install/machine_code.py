"""Reads the instructions that a build holds. As a script, checks an aarch64 build folder."""

import re
import sys
from pathlib import Path

from environments import program, require, run

AVX = re.compile(r"\t(v[a-z]\w*) .*%[xyz]mm")
# The wide registers, the masks, and the 16 more registers that only AVX-512 can name.
AVX512 = re.compile(r"%zmm|%k[0-7]|%[xy]mm(1[6-9]|[23]\d)")
NEON_FMA = {"32": re.compile(r"\tfmla\tv\d+\.4s"), "64": re.compile(r"\tfmla\tv\d+\.2d")}
# The kernels whose time goes into multiply-adds.
PRODUCTS = ("matmul/microkernel", "matmul/skinny", "attention/gemm", "conv/gemm")


def disassemble(objdump, path):
    return run(objdump, "--disassemble", "--no-show-raw-insn", path, capture=True)


def check_x86_64(build):
    """Only the objects that the dispatcher guards may need more than the baseline CPU."""
    objdump = program("objdump", "binutils")
    flags = [path for path in build.rglob("*") if path.name in ("build.ninja", "flags.make")]
    require(flags, f"no build files under {build}")
    for path in flags:
        require(not re.search(r"-m(arch|cpu)=", path.read_text()), f"{path} names a CPU")
    code = {path.relative_to(build): disassemble(objdump, path) for path in build.rglob("*.c.o")}
    for name, pattern, home in (("AVX", AVX, "kernels_avx"), ("AVX-512", AVX512, "kernels_avx512")):
        holders = [str(path) for path, text in code.items() if pattern.search(text)]
        require(holders, f"found no {name} under {build}, not even in {home}*")
        stray = [path for path in holders if home not in path]
        require(not stray, f"{name} outside {home}*: {stray}")
        print(f"{name} is in {len(holders)} of {len(code)} objects, all in {home}*", flush=True)


def check_aarch64(build):
    objdump = program("aarch64-linux-gnu-objdump", "binutils-aarch64-linux-gnu")
    for bits, pattern in NEON_FMA.items():
        for name in PRODUCTS:
            (path,) = build.rglob(f"kernels_generic_{bits}.dir/cpu/{name}.c.o")
            count = len(pattern.findall(disassemble(objdump, path)))
            require(count, f"{path} has no NEON fused multiply-add")
            print(f"{name}, float{bits}: {count} NEON fused multiply-adds")


if __name__ == "__main__":
    check_aarch64(Path(sys.argv[1]))
