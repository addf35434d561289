"""SIGKILL at a hundred random moments, of the job, of the recorder, or of both."""

import os
import random
import signal
import struct
import time
from pathlib import Path

import pytest
from harness import MEMANALYZE, compiled, pool, recorder_of, run, start, summary, wait_for
from puppet import kill_recorder


@pytest.mark.parametrize("seed", range(100))
def test_the_trace_opens_and_has_the_last_event_or_says_why_not(seed):
    chance, victim = random.Random(seed), ["job", "both", "recorder"][seed % 3]
    with start(compiled("counter.c"), "count") as job:
        assert job.stdout.readline() == "ready\n"
        recorder = recorder_of()
        time.sleep(chance.uniform(0, 0.25))
        if victim == "recorder":
            kill_recorder()
            # Once in a while, for long enough that the job gives up on it.
            time.sleep(1.4 if seed % 5 == 0 else chance.uniform(0, 0.05))
        job.kill()
        if victim == "both":
            os.kill(recorder, signal.SIGKILL)
    wait_for(lambda: recorder_of() is None)

    (done,) = struct.unpack("l", Path("count").read_bytes())
    found = summary()
    assert found["state"] == ("complete" if victim == "job" else "unsealed")
    assert ("The recorder died" in "".join(found["warnings"])) == (victim != "job")
    heap = pool(found, "heap") if found["pools"] else {"allocations": 0, "live_blocks": 0}
    events = 2 * heap["allocations"] - heap["live_blocks"] + found["lost_events"]
    assert abs(events - (2 * done - done // 1000)) <= 1, "the kill may fall inside a round"
    assert found["lost_events"] == 0 or victim == "recorder"

    run(MEMANALYZE, "seal", "trace.bin")
    wait_for(lambda: sorted(os.listdir()) == ["count", "trace.bin"])
    assert summary()["pools"] == found["pools"]
