"""Builds the native CPU kernels. If that fails, the package installs without them and runs on XLA alone."""

import json
import os
import platform
import re
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("jaxformers/kernels/cpu")
FLAGS = ["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", "-w"]


class BuildKernels(build_ext):
    def get_ext_filename(self, name: str) -> str:
        return str(Path(*name.split("."))) + ".so"

    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type != "unix":
            raise CompileError(f"there are no native kernels for {platform.system()}")
        import jaxlib

        extension.include_dirs = [str(Path(jaxlib.__file__).with_name("include"))]
        # Only these objects use more than the baseline instructions, and one is chosen at run time.
        built = {name: self._tiles(name, flags) for name, flags in self._instruction_sets().items()}
        extension.extra_objects = [path for path in built.values() if path]
        extension.define_macros = [(f"HAS_{name.upper()}", None) for name, path in built.items() if path]
        if not extension.extra_objects:
            raise CompileError(f"no instruction set of {platform.machine()} could be built")
        super().build_extension(extension)

    def _instruction_sets(self) -> dict[str, list[str]]:
        """The flags of each. A universal build on macOS is for several machines, and each set is for one of them."""
        known = json.loads((SOURCES / "instruction_sets.json").read_text())
        named = re.findall(r"-arch (\w+)", os.environ.get("ARCHFLAGS") or " ".join(self.compiler.compiler_so))
        sets = {}
        for machine in named or [platform.machine()]:
            for name, flags in known.get(machine.replace("arm64", "aarch64"), {}).items():
                # Given an -arch here, setuptools drops those that Python was built with.
                sets[name] = [*flags, "-arch", machine] if named else flags
        return sets

    def _tiles(self, name: str, flags: list[str]) -> str | None:
        """The object file, unless the toolchain lacks the instructions, as binutils before 2.36 lacks AVX-VNNI."""
        try:
            return self.compiler.compile(
                [str(SOURCES / ("amx.cc" if name == "amx" else "tiles.cc"))],
                output_dir=str(Path(self.build_temp, name)),
                macros=[("INSTRUCTION_SET", name)],
                extra_postargs=[*FLAGS, *flags],
            )[0]
        except CompileError as error:
            self.warn(f"the kernels for {name} are left out: {error}")
            return None


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


kernels = Extension(
    "jaxformers.kernels.cpu.libjaxformers",
    [str(SOURCES / "binding.cc")],
    depends=[str(path) for path in (*SOURCES.glob("*.h"), *SOURCES.glob("*.cc"))],
    extra_compile_args=FLAGS,
    language="c++",
    optional=True,
)
setup(ext_modules=[kernels], cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel})
