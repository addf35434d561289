"""The other versions of torch and Python that the slow tests run, each over its stand-in."""

from pathlib import Path
from typing import NamedTuple

from harness import TESTS, built_once, conda_python, run

NEEDS = ["filelock", "fsspec", "jinja2", "networkx", "packaging", "setuptools", "sympy"]


class Version(NamedTuple):
    python: str
    torch: str
    runtime: str

    def __str__(self):
        return f"torch{self.torch}-python{self.python}"


TORCHES = [
    Version("3.11", "2.0.1", "-cu11==11.7.99"),
    Version("3.10", "2.1.2", "-cu12==12.1.105"),
    Version("3.12", "2.6.0", "-cu12==12.4.127"),
    Version("3.13", "2.11.0", "==13.0.96"),
    Version("3.14", "2.16.0", "==13.2.86"),
]


def environment_of(version):
    """The interpreter, and the variables that put the stand-in in place of NVIDIA's libraries."""

    def make(folder):
        # Of NVIDIA's wheels only the runtime's is needed, for its headers.
        run(conda_python(version.python) / "python", "-m", "venv", folder)
        pip = folder / "bin/pip", "install", "--quiet", "--no-compile"
        run(*pip, "--no-deps", f"torch=={version.torch}", f"nvidia-cuda-runtime{version.runtime}")
        numpy = "numpy<2" if version.python <= "3.11" else "numpy"
        run(*pip, *NEEDS, "typing-extensions", numpy)

    def make_standin(folder):
        run(python, TESTS / "cuda_standin/build.py", folder)

    python = built_once(str(version), [], make) / "bin/python"
    sources = list(Path(TESTS, "cuda_standin").rglob("*.[chp]*"))
    folder = built_once(f"standin-{version}", sources, make_standin)
    return python, {"PYTHONPATH": folder, "LD_LIBRARY_PATH": folder}
