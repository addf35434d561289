"""Gets each CPython that memshim supports from conda-forge, in a static and a shared form."""

import asyncio
import subprocess
from pathlib import Path

import rattler

VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]

# conda-forge's `python` has the interpreter built in. This one leaves it in libpython.
LAUNCHER = """
int Py_BytesMain(int argc, char **argv);
int main(int argc, char **argv) { return Py_BytesMain(argc, argv); }
"""


async def install(packages: list[str], prefix: Path) -> None:
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=machine)
    await rattler.install(records, prefix, show_progress=False)


def make(version: str, prefix: Path) -> None:
    """Leaves `bin/python` and `bin/python-shared` in `prefix`. 3.14t is free-threaded."""
    is_free_threaded = version.endswith("t")
    package = "python-freethreading" if is_free_threaded else "python"
    asyncio.run(install([f"{package}={version.removesuffix('t')}"], prefix))
    library = prefix / "lib" / f"libpython{version}.so"
    link = [str(library), f"-Wl,-rpath,{library.parent}", "-o", str(prefix / "bin/python-shared")]
    subprocess.run(["cc", "-xc", "-", "-xnone", *link], input=LAUNCHER, text=True, check=True)
