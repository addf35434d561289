"""A real trace of each released format opens whole, with the figures of the job that made it."""

import pytest
from harness import MIB, TESTS, by_line, pool, rows, summary, table


@pytest.mark.parametrize("version", [1, 2])
def test_a_trace_of_each_format(version):
    """traces/format-1.py made each, on a stand-in GPU, with a sampled heap and a limit of 1M."""
    trace = TESTS / f"traces/format-{version}.bin"
    found = summary(trace)
    assert (found["state"], found["lost_events"], found["steps"]) == ("complete", 0, 400)
    assert [process["exit_code"] for process in found["processes"]] == [0, 4]
    assert by_line(rows(found, "live", "cuda-tensors", device=0))[13] == (400 * MIB, 400)
    assert pool(found, "cuda-reserved", device=0)["live_bytes"] == 402 * MIB
    (leak,) = found["leaks"]
    assert (leak["source"][:11], leak["holder"]["path"]) == ("kept.append", "kept[*]")
    assert [(d["kind"], d["bytes"]) for d in found["diagnoses"]] == [("out-of-memory", 700 * MIB)]
    assert table("gpus", trace=trace)[0]["context_bytes"] == 30 * MIB
    assert table("modules", trace=trace)[0]["parameters"] == 8 * 8 + 8
    alive = table("live", "--at", "step:390", trace=trace)
    assert [row["shape"] for row in alive].count([MIB // 4]) == 390
