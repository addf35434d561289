"""Workers that copy, the tree's total, limits and kills."""

import json
import os
import sys
from pathlib import Path

import pytest
from harness import MIB, SHIM, TESTS, finished, line_with, record, run, summary, table, text

COW = TESTS / "workloads/worker_cow.py"
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("arguments", "workers", "mebibytes"),
    [
        ("--shuffle", 4, (78, 115)),
        pytest.param("", 4, (20, 45), marks=slow),
        pytest.param("--shuffle --workers 18", 18, (78, 115), marks=slow),
        pytest.param("--workers 18", 18, (15, 30), marks=slow),
        pytest.param("--shuffle --storage numpy", 0, None, marks=slow),
    ],
)
def test_workers_that_read_a_list_copy_it(arguments, workers, mebibytes):
    record(sys.executable, COW, *arguments.split())
    found = finished()
    assert (found["leaks"], len(found["diagnoses"])) == ([], workers)
    for copy in found["diagnoses"]:
        assert (copy["kind"], copy["site"]["line"]) == (
            "copy-on-write",
            line_with(COW, "# ALLOCATES"),
        )
        assert mebibytes[0] * MIB <= copy["bytes"] <= mebibytes[1] * MIB
    assert text().count("COPY-ON-WRITE") == bool(workers)
    names = [row["name"] for row in table("procs")]
    assert names == [None, *(f"DataLoader worker {number}" for number in range(workers or 4))]


EPOCHS = """import array, gc, os, sys, time
kind = sys.argv[1]
values = list(range(1000, 1_500_000))
if kind == "array": values = array.array("q", values)
def figures(pid):
    with open(f"/proc/{pid}/smaps_rollup") as lines:
        return {line.split(":")[0]: int(line.split()[1]) << 10 for line in lines if "kB" in line}
for epoch in range(2):
    for worker in range(2):
        if not os.fork():
            sum(values); time.sleep(0.8)
            own = figures("self")
            os.write(1, f"{os.getpid()} {own['Private_Dirty']} {own['Pss']}\\n".encode())
            time.sleep(0.2); os._exit(0)
    time.sleep(0.7); print(os.getpid(), 0, figures("self")["Pss"], flush=True)
    os.wait(); os.wait()
"""


def test_workers_that_restart_each_epoch_and_the_true_total():
    Path("job.py").write_text(EPOCHS)
    said = [
        [*map(int, line.split())]
        for line in record(sys.executable, "job.py", "list").stdout.splitlines()
    ]
    dirty = {pid: size for pid, size, _ in said if size}
    copies = finished()["diagnoses"]
    assert {copy["pid"]: copy["bytes"] for copy in copies} == pytest.approx(dirty, rel=0.03)
    assert {copy["site"]["line"] for copy in copies} == {3}
    procs = json.loads(text("procs", "trace.bin", "--json", "--svg", "charts"))
    assert procs["total"]["pss_bytes"] == pytest.approx(sum(pss for _, _, pss in said[:3]), rel=0.1)
    assert {row["pid"]: row["private_bytes"] for row in procs["rows"][1:]} == pytest.approx(
        dirty, rel=0.05
    )
    assert "together at" in Path("charts/procs.svg").read_text()

    record(sys.executable, "job.py", "array")
    assert finished()["diagnoses"] == [], "the advice works"


@pytest.mark.parametrize(("first", "found"), [("pass", 1), ("gc.freeze()", 0)])
def test_a_collection_in_a_worker_copies_the_imports_and_the_advice_cures_it(first, found):
    library = Path("lib/python3.11/site-packages")
    library.mkdir(parents=True)
    (library / "big.py").write_text("table = [[] for _ in range(1_500_000)]")
    fork = "os.wait() if os.fork() else (gc.collect(), time.sleep(0.6))"
    job = f"import big, gc, os, time; {first}; {fork}"
    record(sys.executable, "-c", job, PYTHONPATH=library.resolve())
    assert ["gc.freeze()" in copy["advice"] for copy in finished()["diagnoses"]] == [True] * found


def test_ranks_are_named_and_their_children_are_not():
    record("sh", "-c", "RANK=3 sh -c 'sleep 0.2; true'; true")
    assert [row["name"] for row in table("procs")] == [None, "rank 3", None]


# A cgroup of either version, in a mount namespace. The job plays the kernel's part.
CGROUP = """import os, pathlib, sys, time
version_1 = ":memory:" in open("/proc/self/cgroup").read()
folder = pathlib.Path("/sys/fs/cgroup/memory" if version_1 else "/sys/fs/cgroup")
limit, usage, events = (
    ["memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control"]
    if version_1 else ["memory.max", "memory.current", "memory.events"]
)
def put(name, text):
    (folder / "new").write_text(str(text)); (folder / "new").rename(folder / name)
if sys.argv[1] == "make":
    folder.mkdir(exist_ok=True); put(limit, 100 << 20); put(usage, 0); put(events, "oom_kill 5")
    sys.exit()
kept = []
for step in range(int(sys.argv[1])):
    kept.append(b"x" * (1 << 20))
    put(usage, len(kept) << 20)
    time.sleep(0.01)
time.sleep(0.3 * (sys.argv[2] != "kernel"))
if sys.argv[2] == "kernel": put(events, "oom_kill 6")
if sys.argv[2] != "nobody": os.kill(os.getpid(), 9)
"""


def in_cgroup(steps, killer):
    Path("job.py").write_text(CGROUP)
    python = f"{sys.executable} job.py"
    script = (
        f"mount -t tmpfs none /sys/fs/cgroup && {python} make && LD_PRELOAD={SHIM} exec {python}"
    )
    run(
        "unshare",
        *([] if os.geteuid() == 0 else ["--map-root-user"]),
        "--mount",
        "sh",
        "-c",
        f"{script} {steps} {killer}",
        check=False,
    )
    return finished()


def test_a_kill_for_memory_leads_the_summary():
    found = in_cgroup(100, "kernel")
    kill, (diagnosis,) = found["kill"], found["diagnoses"]
    assert (kill["out_of_memory"], kill["limit"], kill["limit_bytes"]) == (
        True,
        "cgroup",
        100 * MIB,
    )
    assert kill["rss_bytes"] > 90 * MIB
    assert kill["growing"]["source"] == diagnosis["source"] == 'kept.append(b"x" * (1 << 20))'
    assert (diagnosis["kind"], diagnosis["cause"]) == ("out-of-memory", "killed")
    assert text().split("\n\n")[1].startswith("KILLED")


def test_another_kill_is_not_blamed_on_memory():
    found = in_cgroup(40, "someone")
    assert (found["kill"]["out_of_memory"], found["diagnoses"]) == (False, [])


def test_a_leak_says_when_it_will_reach_the_limit():
    found = in_cgroup(50, "nobody")
    (leak,) = found["leaks"]
    assert (found["kill"], leak["outlook"]["limit"]) == (None, "cgroup")
    assert leak["outlook"]["step"] == pytest.approx(100, rel=0.25)


def test_what_is_released_again_and_again_is_a_note_with_its_slope_and_period():
    Path("job.py").write_text("""import time
log = []
for step in range(200):
    bytes(1000)
    log.append(bytes(100_000))
    if step % 40 == 39: log.clear()
    time.sleep(0.002)
""")
    record(sys.executable, "job.py")
    found = summary()
    (note,) = found["recurring"]
    assert (found["leaks"], found["diagnoses"], note["site"]["line"]) == ([], [], 5)
    assert (note["period_steps"], note["holder"]["path"]) == (40, "log[*]")
    assert note["bytes_per_step"] == pytest.approx(100_000, rel=0.01)
    assert "is released every 40 steps" in " ".join(text().split())
