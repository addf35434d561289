"""Builds the wheel: the shim by cargo-zigbuild, and the analyzer and the archive by maturin.

Both are linked against glibc 2.17, so the wheel works on any machine that torch does. pip puts the
analyzer in the environment's bin/, and the shim in its lib/, where the analyzer looks.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import maturin

TARGET = "x86_64-unknown-linux-gnu"
GLIBC = "2.17"
LIBRARIES = Path("packaging/data/data/lib")


def build_wheel(
    wheel_directory: str,
    config_settings: dict[str, Any] | None = None,
    metadata_directory: str | None = None,
) -> str:
    if not shutil.which("cargo"):
        sys.exit(
            "Building memshim needs Rust: install it from rustup.rs, or install a built wheel."
        )
    os.environ["CARGO_ZIGBUILD_PYTHON_PATH"] = sys.executable
    folder = Path(os.environ.get("CARGO_TARGET_DIR", "target"))
    shim = ["cargo-zigbuild", "zigbuild", "--release", "--locked", "--package=memshim"]
    subprocess.run([*shim, f"--target={TARGET}.{GLIBC}"], check=True)
    LIBRARIES.mkdir(parents=True, exist_ok=True)
    shutil.copy(folder / TARGET / "release/libmemshim.so", LIBRARIES)

    arguments = f"--zig --compatibility manylinux2014 --target {TARGET}"
    settings = {**(config_settings or {}), "maturin.build-args": arguments}
    return str(maturin.build_wheel(wheel_directory, settings, metadata_directory))


if __name__ == "__main__":
    build_wheel(sys.argv[1])
