"""The trace and the job, when processes run, end, get stuck or are killed."""

import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from harness import (
    MEMANALYZE,
    SHIM,
    compiled,
    finished,
    pool,
    record,
    recorder_of,
    run,
    summary,
    text,
    wait_for,
)
from puppet import Puppet, heap, kill_recorder


def test_a_running_job_is_read_up_to_its_last_event(puppet):
    for count in range(1, 31):
        puppet.tell("churn 30000", "keep 1000")
        found = summary()
        assert found["state"] == "recording"
        assert heap(found) == (count * 30_001, count * 1000, count * 1000)


def test_the_file_is_whole_and_alone_as_soon_as_the_job_has_ended(puppet):
    puppet.tell("keep 123")
    puppet.end(code=3)
    shutil.copy("trace.bin", "copy")
    assert sorted(os.listdir()) == ["copy", "trace.bin"]
    found = summary("copy")
    assert (found["state"], found["processes"][0]["exit_code"]) == ("complete", 3)
    assert heap(found) == (1, 123, 123)
    wait_for(lambda: recorder_of() is None)


def test_a_kill_of_job_and_recorder_together_loses_nothing(puppet):
    puppet.tell("keep 1000", "keep 200", "churn 3000000")
    time.sleep(0.2)
    # From here on the events reach only the ring, and one frees a block from before.
    os.kill(recorder_of(), signal.SIGSTOP)
    puppet.tell("drop", "keep 5000", "drop", "keep 30")
    kill_recorder()
    puppet.kill()

    found = summary()
    assert (found["state"], found["lost_events"]) == ("unsealed", 0)
    assert found["processes"][0]["ended"] == "killed"
    assert heap(found) == (3_000_004, 6000, 1030)

    os.mkdir("elsewhere")
    run(MEMANALYZE, "seal", "trace.bin")
    assert sorted(os.listdir()) == ["elsewhere", "trace.bin"]
    sealed = summary(shutil.move("trace.bin", "elsewhere"))
    assert (sealed["state"], sealed["pools"]) == ("complete", found["pools"])


def test_a_copy_without_its_rings_says_that_it_ends_early(puppet):
    puppet.tell("keep 1000")
    time.sleep(0.2)
    kill_recorder()
    puppet.kill()
    shutil.rmtree(next(Path().glob(".memshim-*")))
    assert summary()["state"] == "cut"
    assert "The trace ends early, at byte" in text()
    assert "rings are gone" in run(MEMANALYZE, "seal", "trace.bin", check=False).stderr


def test_a_kill_of_the_job_alone_leaves_a_complete_trace(puppet):
    puppet.tell("keep 77")
    puppet.kill()
    found = finished()
    assert (heap(found), found["processes"][0]["ended"]) == ((1, 77, 77), "killed")
    wait_for(lambda: os.listdir() == ["trace.bin"])


def test_behind_a_stuck_recorder_the_job_drops_and_counts(puppet):
    os.kill(recorder_of(), signal.SIGSTOP)
    puppet.tell("churn 2000000")
    os.kill(recorder_of(), signal.SIGCONT)
    time.sleep(0.5)
    puppet.tell("keep 4000")
    assert puppet.end().count("events are dropped and counted") == 1

    found = finished()
    row = pool(found, "heap")
    assert row["estimated"]
    assert row["live_bytes"] in (4000, 4064), "it records again once the recorder is back"
    releases = row["allocations"] - row["live_blocks"]
    assert found["lost_events"] == 4_000_001 - row["allocations"] - releases > 0
    assert f"{found['lost_events']:,} events lost" in text()


def test_a_running_job_cannot_be_sealed(puppet):
    done = run(MEMANALYZE, "seal", "trace.bin", check=False)
    assert done.returncode == 2
    assert "still being recorded" in done.stderr


def test_a_second_run_moves_the_older_trace_aside(puppet):
    puppet.tell("keep 1")
    # After a kill the recorder lingers, so the second run finds it still finishing.
    puppet.kill()
    second = Puppet()
    second.tell("keep 2")
    said = second.end()
    (older,) = Path().glob("trace.*.bin")
    assert older.name in said
    assert (summary(older)["state"], heap(summary(older))) == ("complete", (1, 1, 1))
    assert heap(summary()) == (1, 2, 2)


def test_the_next_run_seals_a_killed_one_and_removes_its_spool(puppet):
    os.kill(recorder_of(), signal.SIGSTOP)
    puppet.tell("keep 11")
    kill_recorder()
    puppet.kill()
    Puppet().end()
    wait_for(lambda: not list(Path().glob(".memshim-*")))
    assert summary(*Path().glob("trace.*.bin"))["state"] == "complete"
    assert heap(summary(*Path().glob("trace.*.bin"))) == (1, 11, 11)


def test_two_jobs_at_once_each_get_a_trace(puppet):
    second = Puppet()
    puppet.tell("keep 1")
    second.tell("keep 2")
    name = f"trace.{second.process.pid}.bin"
    assert name in second.end()
    puppet.end()
    assert (heap(summary()), heap(summary(name))) == ((1, 1, 1), (1, 2, 2))


def test_a_foreign_file_of_that_name_is_kept():
    Path("trace.bin").write_text("my notes")
    record("true")
    assert [path.read_text() for path in Path().glob("trace.*.bin")] == ["my notes"]


@pytest.mark.parametrize("folder", ["lib", "my lib"])
def test_a_relative_preload_survives_a_change_of_folder(folder):
    os.makedirs(f"{folder}/deeper")
    shutil.copy(SHIM, folder)
    os.chdir(folder)
    script = f"cd deeper; {compiled('family.c')} every-allocator; true"
    assert "ERROR" not in record("bash", "-c", script, LD_PRELOAD="./libmemshim.so").stderr
    found = summary()
    assert pool(found, "heap", found["processes"][1]["pid"])["live_bytes"] == 511
    assert os.listdir("deeper") == []


def test_a_child_that_outlives_the_root_is_in_the_same_trace():
    job = "import os, sys; os.posix_spawn('/bin/sh', ['sh', '-c', sys.argv[1]], os.environ)"
    job += "; os._exit(0)"
    record(sys.executable, "-c", job, f"sleep 1.5; {compiled('family.c')} every-allocator")
    found = finished()
    assert pool(found, "heap", found["processes"][-1]["pid"])["live_bytes"] == 511
    assert [path.name for path in Path().glob("trace*")] == ["trace.bin"]


def test_a_child_with_its_own_out_gets_its_own_trace():
    record("bash", "-c", f"MEMSHIM_OUT=inner.bin {compiled('family.c')} every-allocator; true")
    assert heap(summary("inner.bin")) == (9, 511, 511)


def test_the_job_has_no_thread_descriptor_child_or_handler_of_ours():
    job = """
import os
try: os.wait()
except ChildProcessError: print("no child")
print(os.listdir("/proc/self/fd"), len(os.listdir("/proc/self/task")))
signals = "SigCgt", "SigBlk", "SigIgn", "ShdPnd"
print([line for line in open("/proc/self/status") if line.startswith(signals)])
"""
    assert record(sys.executable, "-c", job).stdout == run(sys.executable, "-c", job).stdout


@pytest.mark.parametrize(
    "trouble",
    ["MEMSHIM_OUT=missing/trace.bin", "MEMSHIM_OUT=/dev/null", "ulimit -f 100; MEMSHIM_QUIET=1"],
)
def test_a_job_that_cannot_be_recorded_runs_all_the_same(trouble):
    job = "bash -c 'echo output; /bin/true; exit 9'"
    done = run("bash", "-c", f"{trouble} LD_PRELOAD={SHIM} {job}", check=False)
    assert (done.stdout, done.returncode) == ("output\n", 9)
    (line,) = done.stderr.splitlines()
    assert line.startswith("memshim: cannot record to")
    assert os.listdir() == []


def test_a_closed_pipe_on_stderr_does_not_kill_the_job():
    job = "import os, subprocess, sys; read, write = os.pipe(); os.close(read)\n"
    job += "sys.exit(subprocess.call('true', stderr=write, env={'LD_PRELOAD': sys.argv[1]}))"
    run(sys.executable, "-c", job, SHIM)
    assert summary()["processes"][0]["exit_code"] == 0


def test_quiet_silences_the_line_and_a_bad_value_gets_one():
    assert record("true", MEMSHIM_QUIET=1).stderr == ""
    complaint, announcement = record("true", MEMSHIM_QUIET="very").stderr.splitlines()
    switches = "1 or 0, true or false, yes or no, on or off"
    assert complaint == "memshim: MEMSHIM_QUIET=very is ignored: it takes " + switches
    assert announcement.startswith("memshim: recording to")


def test_the_spool_can_be_put_elsewhere():
    os.mkdir("fast")
    puppet = Puppet(MEMSHIM_SPOOL="fast")
    puppet.tell("keep 5")
    assert (len(os.listdir("fast")), heap(summary())) == (1, (1, 5, 5))
    puppet.end()
    assert os.listdir("fast") == []


@pytest.mark.parametrize(
    ("value", "is_on"),
    [("TRUE", True), ("yes", True), (" On", True), ("False", False), ("no", False), ("OFF", False)],
)
def test_a_switch_takes_the_usual_words(value, is_on):
    said = record("true", MEMSHIM_QUIET=value).stderr
    assert (said == "", "ignored" in said) == (is_on, False)


@pytest.mark.parametrize("name", ["MEMSHIM_OUTPUT", "memshim_out"])
def test_an_unknown_variable_gets_one_line_for_the_whole_tree(name):
    (said,) = record(
        "sh", "-c", "/bin/true; /bin/true", MEMSHIM_QUIET=1, **{name: "x"}
    ).stderr.splitlines()
    assert said.startswith(f"memshim: {name} is ignored") and "OUT," in said
