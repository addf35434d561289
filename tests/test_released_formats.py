"""A real trace of each released format opens whole, with the figures of the job that made it."""

import json

from harness import MIB, TESTS, by_line, pool, rows, summary, text


def test_format_1():
    """The job took 600 MiB of a stand-in GPU, kept 100 blocks, forked, and asked for 500 more."""
    trace = TESTS / "traces/format-1.bin"
    found = summary(trace)
    assert (found["state"], found["lost_events"], found["warnings"]) == ("complete", 0, [])
    assert [process["exit_code"] for process in found["processes"]] == [0, 4]
    assert pool(found, "cuda-reserved", device=0)["live_bytes"] == 600 * MIB
    assert by_line(rows(found, "live", "heap"))[8][1] == 100 + 1, "the blocks and their list"
    assert found["leaks"][0]["source"] == "kept.append(bytes(100_000))"
    assert (found["leaks"][0]["holder"]["path"], found["steps"]) == ("kept[*]", 100)
    assert [(d["kind"], d["bytes"]) for d in found["diagnoses"]] == [("out-of-memory", 500 * MIB)]
    assert json.loads(text("gpus", trace, "--json"))["rows"][0]["context_bytes"] == 30 * MIB
