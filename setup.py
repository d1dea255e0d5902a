"""Builds the C core and its Cython binding as one abi3 extension."""

from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

core = Extension(
    "cmdpfast._backends.cpu",
    sources=["src/cmdpfast/_backends/cpu.pyx", *sorted(map(str, Path("csrc").glob("*.c")))],
    depends=sorted(map(str, Path("csrc").glob("*.h"))),
    include_dirs=["csrc"],
    libraries=["m"],
    define_macros=[("Py_LIMITED_API", "0x030F0000")],
    py_limited_api=True,
    extra_compile_args=[
        "-std=c11",
        "-O3",
        "-fstrict-overflow",  # Python's flags make indices wrap, and such loops do not vectorise
        "-fomit-frame-pointer",  # they also reserve a register that the sweeps need
        "-ffp-contract=off",  # the exact sums rely on each operation being rounded as written
        "-fopenmp-simd",  # vectorised reductions only; it links no OpenMP runtime
        "-fvisibility=hidden",
        "-pthread",
    ],
    extra_link_args=["-pthread"],
)

setup(
    ext_modules=cythonize([core], build_dir="build"),
    options={"bdist_wheel": {"py_limited_api": "cp315"}},
)
