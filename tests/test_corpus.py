"""Verdicts on the recorded traces of corpus/, and with --slow on the same jobs run again."""

import sys
import tarfile

import pytest
from harness import TESTS, built_once, finished, record, summary
from test_cases import CASES

ARCHIVE = TESTS / "corpus/traces.tar.xz"

# For each job of jobs/unrehearsed.py: the holder's path and kind, if it leaks.
UNREHEARSED = {
    "moving_average_keeps_graphs": ("average", "autograd graph"),
    "cached_method_keeps_self": ("Document.norm", "cache"),
    "producer_outruns_consumer": ("pending.queue[*]", "deque"),
    "handler_keeps_records": (".handlers[*].records[*]", "list"),
    "tasks_never_end": ("tasks[*]", "set"),
    "varying_lengths": None,
    "generation_with_a_cache": None,
    "epochs_with_workers_and_checkpoints": None,
    "bounded_cache_fills": None,
    "table_is_filled_in_place": None,
}


def recorded(name):
    def unpack(folder):
        with tarfile.open(ARCHIVE) as archive:
            archive.extractall(folder, filter="data")

    return summary(built_once("corpus", [ARCHIVE], unpack) / f"{name}.bin", "--top", "5")


def run_again(name):
    record(sys.executable, TESTS / "jobs/unrehearsed.py", name)
    return finished()


@pytest.mark.parametrize("name", CASES)
def test_a_healthy_twin_has_no_finding(name):
    found = recorded(f"healthy-{name}")
    assert (found["state"], found["leaks"], found["diagnoses"]) == ("complete", [], [])
    assert [finding["kind"] for finding in found["findings"] if finding["severity"] == "ok"]


@pytest.mark.parametrize("source", [recorded, pytest.param(run_again, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", UNREHEARSED)
def test_an_unrehearsed_job_gets_its_verdict(name, source):
    found = source(name)
    assert (len(found["leaks"]), found["diagnoses"]) == (bool(UNREHEARSED[name]), [])
    for leak in found["leaks"]:
        path, kind = UNREHEARSED[name]
        assert leak["source"].endswith(f"# {name}")
        assert (path in leak["holder"]["path"], leak["holder"]["kind"]) == (True, kind)


def test_a_buffer_that_a_leaking_line_took_once_does_not_hide_its_holder():
    """On the CPU that recorded this, the BLAS takes 4.5 MiB at the model's first call."""
    (leak,) = recorded("graph-beside-a-blas-buffer")["leaks"]
    assert leak["holder"]["path"] == "error_sum"
    assert "outputs = model(inputs)" in [line["source"] for line in leak["others"]]
