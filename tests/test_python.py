"""Python stacks and the end of the script, on every supported CPython."""

import json
import sys
from pathlib import Path

import interpreters
import pytest
from harness import (
    MIB,
    TESTS,
    by_line,
    compiled,
    conda_python,
    pool,
    record,
    rows,
    run,
    summary,
    text,
)


@pytest.fixture(
    params=[(v, form) for v in interpreters.VERSIONS for form in ("static", "shared")], ids="-".join
)
def python(request):
    version, form = request.param
    path = conda_python(version) / ("python" if form == "static" else "python-shared")
    assert ("libpython" in run("readelf", "--dynamic", path).stdout) == (form == "shared")
    return path


def test_stacks_equal_what_python_sees(python):
    expected = json.loads(record(python, TESTS / "jobs/stacks.py").stdout)
    live = rows(summary(), "live", "heap")
    found = {row["site"]["file"]: row["stack"] for row in live if row["site"]}
    assert len(expected) == 4 * (40 * 7 + 1)
    assert {name: found.get(name) for name in expected} == expected


def test_live_means_before_the_teardown(python):
    job = "kept = bytes(3 << 20)\ngone = bytes(5 << 20)\ndel gone"
    record(python, "-c", job)
    live = by_line(rows(summary(), "live", "heap"))
    assert 3 * MIB < live[1][0] < 3 * MIB + 1000
    assert 2 not in live


def test_every_object_can_come_from_malloc_while_threads_outlive_the_script(python):
    job = """
import os, sys, threading, time
def spin(depth):
    return [str(number) for number in range(99)] and depth and spin(depth - 1)
def forever():
    while True: spin(300); __import__("zlib").compress(bytes(9999))
for _ in range(3): threading.Thread(target=forever, daemon=True).start()
time.sleep(0.2)
# By then their frames are freed. CPython 3.10 crashes by itself if one wakes still later.
class Lingers:
    def __del__(self, sleep=time.sleep, leave=os._exit): sleep(0.05); leave(0)
sys.lingers = Lingers()
"""
    record(python, "-c", job, PYTHONMALLOC="malloc", MALLOC_PERTURB_=165)
    found = summary("trace.bin", "--top", "0")
    assert (found["lost_events"], found["warnings"]) == (0, [])
    assert pool(found, "heap")["allocations"] > 10_000


def test_a_stack_that_is_too_deep_keeps_its_inner_frames_and_says_so():
    record(sys.executable, "-c", "f = lambda n: f(n - 1) if n else bytes(1 << 24)\nkept = f(900)")
    row = rows(summary(), "live", "heap")[0]
    assert (len(row["stack"]), row["stack_is_whole"]) == (512, False)
    assert row["site"] == {"file": "<string>", "line": 1, "function": "<lambda>"}


def test_an_unknown_python_costs_the_stacks_and_says_so():
    Path("future.c").write_text('char *Py_GetVersion(void) { return "3.99.0"; } int main() {}')
    record(compiled(Path("future.c").resolve(), "-rdynamic"))
    assert "No Python stacks" in text()


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_are_in_the_same_trace_with_their_own_stacks(method):
    Path("job.py").write_text("""import multiprocessing, sys
def work():
    global kept
    kept = bytes(7 << 20)
if __name__ == "__main__":
    inherited = bytes(9 << 20)
    worker = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    worker.start()
    worker.join()
    print(worker.pid)
""")
    worker = int(record(sys.executable, "job.py", method).stdout)
    live = by_line(rows(summary(), "live", "heap", worker))
    assert (live[4][0] // MIB, live[4][1]) == (7, 1)
    assert 6 not in live
