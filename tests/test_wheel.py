"""The wheel, as someone without Rust and without this checkout gets it."""

import asyncio
import json
import os
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import interpreters
import pytest
from harness import ROOT, built_once, compiled, pool, run, summary


@pytest.fixture(scope="module")
def wheel():
    found = list(ROOT.glob("dist/*.whl"))
    assert len(found) == 1, "run scripts/wheel"
    return found[0]


def install_and_use(what, **variables):
    """In an environment of its own, which borrows torch."""
    run(sys.executable, "-m", "venv", "my env")
    run("my env/bin/pip", "install", what, timeout=3000, **variables)
    shutil.copy(ROOT / "examples/train.py", ".")
    user = {"PATH": f"{Path('my env/bin').resolve()}:/usr/bin:/bin"}
    user["PYTHONPATH"] = sysconfig.get_path("purelib")
    said = run(
        "sh", "-c", "memanalyze run -- python train.py && memanalyze report trace.bin", **user
    )
    assert re.search(r"^LEAK  train.py:18 keeps 1 more tensor a step", said.stdout, re.MULTILINE)
    assert "NOTE" not in said.stdout
    assert "train.py:18" in Path("report/index.html").read_text()
    found = run("sh", "-c", "memanalyze doctor", **user).stdout
    assert "myenv/lib/libmemshim.so" in "".join(found.split())
    run("my env/bin/pip", "uninstall", "--yes", "memshim")
    assert not [*Path("my env").rglob("*memshim*"), *Path("my env").rglob("memanalyze")]


def test_pip_installs_the_built_file(wheel):
    assert "manylinux2014_x86_64" in wheel.name
    install_and_use(wheel)


@pytest.mark.slow
def test_pip_installs_from_a_git_url():
    """It builds the latest commit."""
    install_and_use(f"git+file://{ROOT}", CARGO_TARGET_DIR=ROOT / "target/from-git")


def test_both_files_run_on_glibc_2_17(wheel):
    zipfile.ZipFile(wheel).extractall("wheel")
    (shim,), (analyzer,) = Path("wheel").rglob("libmemshim.so"), Path("wheel").rglob("memanalyze")
    for file in shim, analyzer:
        versions = re.findall(r"GLIBC_2\.(\d+)", run("readelf", "--version-info", file).stdout)
        assert max(map(int, versions)) <= 17
        os.chmod(file, 0o755)

    def make(folder):
        asyncio.run(interpreters.install(["sysroot_linux-64=2.17"], folder))

    (loader,) = built_once("glibc-2.17", [], make).glob("x86_64-conda-*/sysroot/lib64/ld-2.17.so")
    old, root = [loader, "--library-path", loader.parent], loader.parents[1]
    linking = [f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", "-std=gnu11"]
    job = compiled("known.c", *linking, f"-Wl,--dynamic-linker={loader}")
    figures = []
    for count in 0, 1000:
        done = run(
            job, count, LD_PRELOAD=shim.resolve(), LD_DEBUG="files", LD_LIBRARY_PATH=loader.parent
        )
        assert f"calling init: {loader.parent}/libc.so.6" in done.stderr
        found = json.loads(run(*old, analyzer, "trace.bin", "--json").stdout)
        assert (found["state"], len(found["processes"])) == ("complete", 3)
        figures.append(pool(summary(), "heap")["live_bytes"])
    assert figures[1] - figures[0] == 4 * 1000 * 300 // 2
