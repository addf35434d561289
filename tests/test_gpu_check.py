"""scripts/gpu-check on the stand-in. Its rows are the equalities of every allocator mode."""

import re
import sys

import pytest
from harness import BUILD, ROOT, run
from versions import TORCHES, environment_of


def table(python, *arguments, **variables):
    done = run(
        ROOT / "scripts/gpu-check",
        "--built",
        BUILD,
        *arguments,
        PYTHON=python,
        check=False,
        **variables,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return re.findall(r"^(pass|FAIL|-) +(.{1,45}?)(?:  +(.*))?$", done.stdout, re.MULTILINE)


def test_every_row_passes_or_needs_a_gpu(standin):
    rows = table(sys.executable, **standin)
    not_run = {name: remark for result, name, remark in rows if result != "pass"}
    on_hardware = ["NCCL and DDP", "CuPy", "JAX", "step time", "torch.compile"]
    assert (not_run, len(rows)) == (dict.fromkeys(on_hardware, "needs a GPU"), 23)


def test_it_can_fail(standin):
    command = ROOT / "scripts/gpu-check", "--built", BUILD, "--only", "books"
    done = run(*command, PYTHON=sys.executable, STANDIN_NVML="absent", check=False, **standin)
    assert (done.returncode, re.findall("^FAIL", done.stdout, re.MULTILINE)) == (1, ["FAIL"])


@pytest.mark.slow
@pytest.mark.parametrize("version", TORCHES, ids=str)
def test_another_torch_passes_too(version):
    python, standin = environment_of(version)
    passes = [result for result, _, _ in table(python, **standin)].count("pass")
    assert passes == {"2.0.1": 15, "2.1.2": 17}.get(version.torch, 18)
