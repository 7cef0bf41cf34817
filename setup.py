"""Finds the packages and compiles the fused kernel into them. The rest is in pyproject.toml.

The library is no Python extension and includes no TensorFlow header, so one wheel serves
every Python and every TensorFlow, and the build needs neither's development files.
"""

import os
import runpy
import shlex
import subprocess
import sys
import tempfile
from glob import glob
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FLAGS = runpy.run_path("kernels/flags.bzl")


def compile_kernel(sources: list[str], target: Path) -> None:
    """Builds beside `target` and renames, since a running process may have it mapped."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".build") as folder:
        stub, library = Path(folder, FLAGS["FRAMEWORK"]), Path(folder, target.name)
        empty = ["-x", "c++", os.devnull, f"-Wl,-soname,{stub.name}"]
        subprocess.run([*compiler, "-shared", *empty, "-o", stub], check=True)
        inputs = [*sources, "-Wl,--no-as-needed", stub, *FLAGS["LINKOPTS"]]
        subprocess.run(
            [*compiler, "-shared", *FLAGS["COPTS"], "-I.", *inputs, "-o", library], check=True
        )
        library.replace(target)


class BuildKernel(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        # The second dot keeps tools that walk a package from taking it for a module.
        return os.path.join(*fullname.split(".")) + ".cpu.so"

    def run(self) -> None:
        (kernel,) = self.extensions
        try:
            compile_kernel(kernel.sources, Path(self.get_ext_fullpath(kernel.name)))
        except (OSError, subprocess.CalledProcessError) as error:
            self.extensions = []
            print(
                f"warning: the fused kernel was not built ({error}). tf_lossscale will run on "
                "stock TensorFlow ops. For the kernel, install a C++17 compiler and reinstall.",
                file=sys.stderr,
            )


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


sources = sorted(glob("kernels/core/*.cc") + glob("kernels/op/*.cc"))
setup(
    packages=[
        *find_namespace_packages(include=["tf_lossscale", "tf_lossscale.*"]),
        "tf_lossscale.configs",
    ],
    ext_modules=[Extension("tf_lossscale.gradients.libtfls", sources, optional=True)],
    cmdclass={"build_ext": BuildKernel, "bdist_wheel": WheelForAnyPython},
)
