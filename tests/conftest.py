import sys

import pytest
from harness import MEMANALYZE, ROOT, SHIM, TESTS, built_once, run


def pytest_sessionstart():
    if not (SHIM.exists() and MEMANALYZE.exists()):
        pytest.exit("the release build is missing; run scripts/test", returncode=1)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def standin():
    """The variables that give a job two stand-in GPUs of 1 GiB."""
    source = TESTS / "cuda_standin"
    inputs = [*source.rglob("*.[ch]"), *source.glob("*.py"), ROOT / "requirements/demo.txt"]
    folder = built_once("standin", inputs, lambda to: run(sys.executable, source / "build.py", to))
    return {"PYTHONPATH": folder, "LD_LIBRARY_PATH": folder}
