"""The rules on which crates and modules may use which."""

import sys
from pathlib import Path

import pytest
from harness import ROOT, run

CYCLES = ROOT / "scripts/module_cycles.py"


def crate(files):
    for name, code in {"Cargo.toml": "", **{f"src/{k}": v for k, v in files.items()}}.items():
        Path("crate", name).parent.mkdir(parents=True, exist_ok=True)
        Path("crate", name).write_text(code)
    return run(sys.executable, CYCLES, ".", check=False)


@pytest.mark.parametrize(
    "back",
    [
        "use crate::high::Top;",
        "use super::super::{high::{Top as Other}};",
        "fn f() { crate::high::top() }",
        "use crate::Top;",
    ],
)
def test_a_cycle_between_modules_fails_the_lint(back):
    files = {
        "lib.rs": "mod high; mod low; pub use high::Top;",
        "high.rs": "use crate::low::Deep;",
        "low/mod.rs": "mod deep; pub use deep::Deep;",
    }
    assert crate({**files, "low/deep.rs": f"// {back}"}).returncode == 0
    done = crate({**files, "low/deep.rs": back})
    assert (done.returncode, "high uses crate::low::Deep" in done.stdout) == (1, True)


def test_reading_a_trace_needs_no_crate_of_cuda_or_nvml():
    def gpu_crates(package):
        tree = [
            "cargo",
            "tree",
            "--locked",
            "--manifest-path",
            ROOT / "Cargo.toml",
            "--edges=normal",
        ]
        names = run(*tree, "--package", package).stdout
        return [name for name in ("cudarc", "nvml") if name in names]

    assert (gpu_crates("memshim-analysis"), gpu_crates("memanalyze")) == ([], ["cudarc", "nvml"])
