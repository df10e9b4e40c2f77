"""Builds the native CPU kernels. If that fails, the package installs without them and runs on XLA alone."""

import json
import platform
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
        machine = platform.machine().replace("arm64", "aarch64")
        instruction_sets = json.loads((SOURCES / "instruction_sets.json").read_text()).get(machine)
        if not instruction_sets or self.compiler.compiler_type != "unix":
            raise CompileError(f"there are no native kernels for {platform.system()} on {machine}")
        import jaxlib

        extension.include_dirs = [str(Path(jaxlib.__file__).with_name("include"))]
        # Only these objects use more than the baseline instructions, and one is chosen at run time.
        extension.extra_objects = [
            self.compiler.compile(
                [str(SOURCES / "tiles.cc")],
                output_dir=str(Path(self.build_temp, name)),
                macros=[("INSTRUCTION_SET", name)],
                extra_postargs=[*FLAGS, *flags],
            )[0]
            for name, flags in instruction_sets.items()
        ]
        super().build_extension(extension)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


kernels = Extension(
    "jaxformers.kernels.cpu.libjaxformers",
    [str(SOURCES / "binding.cc")],
    depends=[str(path) for path in (*SOURCES.glob("*.h"), SOURCES / "tiles.cc")],
    extra_compile_args=FLAGS,
    language="c++",
    optional=True,
)
setup(ext_modules=[kernels], cmdclass={"build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel})
