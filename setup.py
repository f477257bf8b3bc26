"""Builds the compiled kernels. Everything else about the package is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

NATIVE = Path("kernels/hubquant_kernels/native")

setup(
    ext_modules=[
        Extension(
            "hubquant_kernels._native",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            # A fused multiply-add rounds once instead of twice, so the bytes would depend on the processor.
            extra_compile_args=["-O3", "-std=gnu11", "-fno-fast-math", "-ffp-contract=off", "-fvisibility=hidden"],
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
