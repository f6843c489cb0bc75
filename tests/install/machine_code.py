"""Reads the instructions that a build holds. As a script, checks an aarch64 build folder."""

import re
import sys
from pathlib import Path

from environments import program, require, run

AVX = re.compile(r"\t(v[a-z]\w*) .*%[xyz]mm")
NEON_FMA = {"32": re.compile(r"\tfmla\tv\d+\.4s"), "64": re.compile(r"\tfmla\tv\d+\.2d")}
# The kernels whose time goes into multiply-adds.
PRODUCTS = ("matmul_tiles", "matmul_thin", "attention", "attention_grad", "conv_product")


def disassemble(objdump, path):
    return run(objdump, "--disassemble", "--no-show-raw-insn", path, capture=True)


def check_x86_64(build):
    """Only the objects that the dispatcher guards may need more than the baseline CPU."""
    objdump = program("objdump", "binutils")
    flags = [path for path in build.rglob("*") if path.name in ("build.ninja", "flags.make")]
    require(flags, f"no build files under {build}")
    for path in flags:
        require(not re.search(r"-m(arch|cpu)=", path.read_text()), f"{path} names a CPU")
    objects = list(build.rglob("*.c.o"))
    with_avx = [path for path in objects if AVX.search(disassemble(objdump, path))]
    require(with_avx, f"found no AVX under {build}, not even in the avx2 kernels")
    stray = [str(path.relative_to(build)) for path in with_avx if "kernels_avx2_" not in str(path)]
    require(not stray, f"AVX outside the avx2 kernels: {stray}")
    print(f"AVX is in {len(with_avx)} of {len(objects)} objects, all avx2 kernels", flush=True)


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
