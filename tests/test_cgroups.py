"""Limits and kills for memory: with the kernel's own killer, and on files that play a cgroup.

In one file they run one after another, which they must, since they share the machine's count.
"""

import os
import sys
from pathlib import Path

import pytest
from harness import (
    MEMANALYZE,
    MIB,
    SHIM,
    TESTS,
    UNSHARE,
    finished,
    line_with,
    run,
    start,
    text,
    wait_for,
)

LEAK = TESTS / "jobs/leak.py"


@pytest.fixture
def cgroup():
    """Makes memory cgroups of version 1 below the one that the test is in, and removes them."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = [line.split(":")[2] for line in lines if line.split(":")[1] == "memory"]
    top = Path(f"/sys/fs/cgroup/memory{''.join(own)}/memshim-test-{os.getpid()}")
    try:
        top.mkdir()
    except OSError as error:
        pytest.skip(f"it needs a memory cgroup of its own, of version 1: {error}")
    made = [top]

    def make(name, mebibytes=None):
        made.append(top / name)
        made[-1].mkdir()
        if mebibytes:
            (made[-1] / "memory.limit_in_bytes").write_text(f"{mebibytes}M")
            (made[-1] / "memory.swappiness").write_text("0")
        return made[-1]

    yield make
    for group in reversed(made):
        wait_for(lambda group=group: not (group / "cgroup.procs").read_text())
        group.rmdir()


def inside(group, *command):
    return ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group, *command]


def assert_killed_for_memory(group, mebibytes):
    assert "oom_kill 1" in (group / "memory.oom_control").read_text()
    kill = finished()["kill"]
    assert (kill["out_of_memory"], kill["limit_bytes"]) == (True, mebibytes * MIB)
    return kill


@pytest.mark.parametrize("enters", ["before", "after"])
def test_the_kernels_kill_is_seen_in_whichever_cgroup_the_job_is_in(cgroup, enters):
    group, launcher, job = (
        cgroup("job", 100),
        [MEMANALYZE, "run", "--"],
        [sys.executable, LEAK, 900],
    )
    command = (
        inside(group, *launcher, *job) if enters == "before" else launcher + inside(group, *job)
    )
    assert run(*command, check=False).returncode == 137
    kill = assert_killed_for_memory(group, 100)
    assert kill["growing"]["site"]["line"] == line_with(LEAK, "# LEAKS")


@pytest.mark.parametrize("idle_seconds", [5, pytest.param(100, marks=pytest.mark.slow)])
def test_a_victim_that_was_idle_is_dated_by_its_death(cgroup, idle_seconds):
    Path("job.py").write_text("""import os, sys, time
if os.fork():
    largest = b"x" * 120_000_000
    os.wait()
time.sleep(float(sys.argv[1]))
kept = []
for step in range(40):
    kept.append(b"y" * 1_000_000)
    time.sleep(0.02)
""")
    group = cgroup("job", 160)
    job = ["env", f"LD_PRELOAD={SHIM}", sys.executable, "job.py", idle_seconds]
    assert run(*inside(group, *job), check=False).returncode == -9
    kill = assert_killed_for_memory(group, 160)
    assert (kill["seconds"] > idle_seconds, kill["growing"]["site"]["line"]) == (True, 8)


def test_the_room_is_the_least_of_all_levels(cgroup):
    """As under Slurm, where the job and each of its steps have the same limit."""
    _, step, other_step = cgroup("job", 300), cgroup("job/step", 300), cgroup("job/other", 300)
    hold = "kept = b'x' * (150 << 20); print(flush=True); input()"
    with start(*inside(other_step, sys.executable, "-c", hold), LD_PRELOAD="") as neighbour:
        neighbour.stdout.readline()
        run(*inside(step, "env", f"LD_PRELOAD={SHIM}", sys.executable, LEAK, 200))
        (leak,) = finished()["leaks"]
        neighbour.communicate("\n")
    room_bytes = leak["outlook"]["seconds"] * leak["bytes_per_second"]
    assert 30 * MIB < room_bytes < (300 - 150 - 50) * MIB


def test_a_limit_above_the_root_that_a_container_sees_counts(cgroup):
    _, own = cgroup("pod", 150), cgroup("pod/container")
    job = f"LD_PRELOAD={SHIM} exec {sys.executable} {LEAK} 200"
    script = f"mount --bind {own} /sys/fs/cgroup/memory && {job}"
    run(*inside(own, "unshare", "--mount", "--cgroup", "sh", "-c", script))
    assert finished()["leaks"][0]["outlook"]["limit_bytes"] == 150 * MIB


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
    run(*UNSHARE, "--mount", "sh", "-c", f"{script} {steps} {killer}", check=False)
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
