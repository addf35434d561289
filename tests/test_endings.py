"""How a process ended: by which exit code or signal, or that nobody saw it."""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from harness import (
    MEMANALYZE,
    SHIM,
    TESTS,
    UNSHARE,
    compiled,
    finished,
    gate,
    line_with,
    notes,
    record,
    run,
    summary,
    text,
)

LEAK = TESTS / "jobs/leak.py"
CLEAN_WAYS = [
    "system-call",
    "quick-exit",
    "daemon",
    "exec-without-environment",
    "exec-of-static-program",
]
# From 6.15 on, a pidfd tells any process how another one ended.
KERNEL_TELLS = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15)


def ending(process):
    return process["ended"], process["exit_code"], process.get("signal")


def on_old_kernel(*command):
    """The command, where only a process's parent can learn how it ended."""
    return [compiled("old_kernel.c"), *command]


@pytest.mark.parametrize("way", CLEAN_WAYS)
def test_a_clean_exit_that_passes_no_hook_is_never_a_kill(way):
    job, exited, unknown = (
        [compiled("endings.c"), way],
        ("exited", 0, None),
        ("unknown", None, None),
    )
    preloaded = ["env", f"LD_PRELOAD={SHIM}", *job]
    for command, expected in [
        (preloaded, exited if KERNEL_TELLS else unknown),
        (on_old_kernel(*preloaded), unknown),
        (on_old_kernel(MEMANALYZE, "run", "--", *job), exited),
    ]:
        run(*command)
        found = finished()
        assert (ending(found["processes"][0]), found["kill"]) == (expected, None), command
        assert "KILLED" not in text()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGSEGV, signal.SIGKILL, signal.SIGINT])
def test_a_signal_is_named_and_ctrl_c_is_no_kill(number):
    job = ["env", "--default-signal", compiled("endings.c"), "signal", int(number)]
    run(*on_old_kernel(MEMANALYZE, "run", "--", *job), check=False)
    found, is_ctrl_c = summary(), number == signal.SIGINT
    expected = ("interrupted" if is_ctrl_c else "killed", None, number.name)
    assert (ending(found["processes"][0]), found["diagnoses"]) == (expected, [])
    assert (f"by {number.name}" in text(), found["kill"] is None) == (not is_ctrl_c, is_ctrl_c)


def test_a_parent_that_is_recorded_tells_how_its_children_ended():
    job = f"{compiled('endings.c')} quick-exit; {compiled('endings.c')} signal 11; true"
    run(*on_old_kernel("env", f"LD_PRELOAD={SHIM}", "sh", "-c", job))
    _, quick, crashed = finished()["processes"]
    assert (ending(quick), ending(crashed)) == (("exited", 0, None), ("killed", None, "SIGSEGV"))


def test_python_that_is_interrupted_says_so():
    job = "import os, signal; signal.signal(2, signal.default_int_handler); os.kill(os.getpid(), 2)"
    run(MEMANALYZE, "run", "--", sys.executable, "-c", job, check=False)
    found = summary()
    assert (found["processes"][0]["ended"], found["kill"]) == ("interrupted", None)


def test_a_job_that_goes_on_unrecorded_does_not_pass_the_gate():
    healthy = "import os, time\nfor _ in range(300): bytes(9999); time.sleep(0.003)\n"
    leaking = [sys.executable, str(LEAK), "250"]
    job = f"{healthy}os.execve({sys.executable!r}, {leaking}, {{}})"
    run(MEMANALYZE, "run", "--", sys.executable, "-c", job)
    assert "Nothing was recorded of the last" in notes(summary())
    assert gate("--no-leaks") == ["unknown"]


def test_a_job_that_becomes_another_user_is_summarized_whole():
    """As the entry point of a container does. It takes root, and files that all users can read."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        memanalyze, _, job = (shutil.copy(path, folder) for path in (MEMANALYZE, SHIM, LEAK))
        nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        command = [*nobody, "/usr/bin/python3", job, 200]
        done = run(memanalyze, "run", "--json", "-o", f"{folder}/t.bin", "--", *command)
    found = json.loads(done.stdout)
    assert (found["kill"], {process["ended"] for process in found["processes"]}) == (
        None,
        {"exited"},
    )
    assert found["leaks"][0]["site"]["line"] == line_with(LEAK, "# LEAKS")
    assert "this user cannot join the run" in done.stderr


def test_after_a_pid_1_with_threads_and_children_a_copy_of_the_trace_is_whole():
    Path("job.py").write_text("""import subprocess, threading, time
threading.Thread(target=time.sleep, args=[60], daemon=True).start()
child = subprocess.Popen(["sh", "-c", "echo; exec sleep 60"], stdout=subprocess.PIPE)
child.stdout.readline()
kept = [bytes(1000) for _ in range(200_000)]
""")
    container = [*UNSHARE, "--pid", "--fork", "--mount-proc", "env", f"LD_PRELOAD={SHIM}"]
    run(*container, sys.executable, "job.py")
    os.mkdir("elsewhere")
    found = summary(shutil.copy("trace.bin", "elsewhere"))
    assert (found["state"], found["processes"][0]["exit_code"]) == ("complete", 0)
    assert (found["live"][0]["blocks"] >= 200_000, found["kill"]) == (True, None)


def test_the_next_command_reads_a_complete_trace():
    for _ in range(3):
        record(
            "sh",
            "-c",
            f"{compiled('endings.c')} quick-exit; exec {compiled('endings.c')} quick-exit",
        )
        assert summary()["state"] == "complete"
