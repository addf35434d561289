"""scripts/gpu-check on the stand-in. Its rows are the equalities of every allocator mode."""

import re
import sys
from pathlib import Path

import pytest
from harness import ROOT, TESTS, built_once, conda_python, run


def table(python, *arguments, **variables):
    done = run(ROOT / "scripts/gpu-check", *arguments, PYTHON=python, check=False, **variables)
    assert done.returncode == 0, done.stdout + done.stderr
    return re.findall(r"^(pass|FAIL|-) +(.{1,45}?)(?:  +(.*))?$", done.stdout, re.MULTILINE)


def test_every_row_passes_or_needs_a_gpu(standin):
    rows = table(sys.executable, **standin)
    not_run = {name: remark for result, name, remark in rows if result != "pass"}
    assert not_run == dict.fromkeys(["CuPy", "JAX", "step time", "torch.compile"], "needs a GPU")
    assert len(rows) == 19


def test_it_can_fail(standin):
    command = ROOT / "scripts/gpu-check", "--only", "books"
    done = run(*command, PYTHON=sys.executable, STANDIN_NVML="absent", check=False, **standin)
    assert (done.returncode, re.findall("^FAIL", done.stdout, re.MULTILINE)) == (1, ["FAIL"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "torch", "cuda", "passes"),
    [
        ("3.11", "2.0.1", "cu11==11.7.99", 13),
        ("3.12", "2.4.1", "cu12==12.1.105", 15),
        ("3.10", "2.8.0", "cu12==12.8.90", 15),
    ],
)
def test_an_older_torch_passes_too(version, torch, cuda, passes):
    def make(folder):
        # Of NVIDIA's wheels only the runtime's is needed, for its headers.
        run(conda_python(version) / "python", "-m", "venv", folder)
        pip = folder / "bin/pip", "install", "--quiet"
        run(*pip, "--no-deps", f"torch=={torch}", f"nvidia-cuda-runtime-{cuda}")
        run(
            *pip,
            "filelock",
            "fsspec",
            "jinja2",
            "networkx",
            "numpy<2",
            "setuptools",
            "sympy",
            "typing-extensions",
        )

    def make_standin(folder):
        run(python, TESTS / "cuda_standin/build.py", folder)

    python = built_once(f"torch{torch}", [], make) / "bin/python"
    sources = [path for path in Path(TESTS, "cuda_standin").rglob("*.[chp]*")]
    folder = built_once(f"standin{torch}", sources, make_standin)
    rows = table(python, PYTHONPATH=folder, LD_LIBRARY_PATH=folder)
    assert [result for result, _, _ in rows].count("pass") == passes
