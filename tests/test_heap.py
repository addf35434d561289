"""Programs whose allocations are known."""

import json
import struct
import subprocess
import sys

import pytest
from harness import ROOT, SHIM, by_line, compiled, environment, pool, record, rows, summary, text

FIGURES = ["allocations", "peak_bytes", "live_bytes", "live_blocks"]
PAGE = 4096


def figures(found, name="heap", pid=None):
    row = pool(found, name, pid)
    assert found["lost_events"] == 0
    assert not row["estimated"]
    return [row[figure] for figure in FIGURES]


def beyond_libc(*command, count, **variables):
    """The heap's figures, less those of a run with a count of 0: libc allocates for each thread."""
    record(*command, 0, **variables)
    libc = figures(summary())
    record(*command, count, **variables)
    return dict(zip(FIGURES, map(int.__sub__, figures(summary()), libc), strict=True))


def test_threads_realloc_fork_and_exec_are_exact():
    blocks = 4 * 50_000
    assert beyond_libc(compiled("known.c"), count=50_000) == {
        "allocations": 2 * blocks,
        "peak_bytes": 300 * blocks,
        "live_bytes": 300 * blocks // 2,
        "live_blocks": blocks // 2,
    }
    found = summary()
    root, forked, execed = found["processes"]
    assert (root["parent"], forked["parent"], execed["parent"]) == (None, root["pid"], root["pid"])
    assert [process["exit_code"] for process in found["processes"]] == [0, 5, 7]
    assert execed["command"].endswith("known after-exec")
    assert figures(found, pid=forked["pid"]) == [2, 5000, 50, 1]
    assert figures(found, pid=execed["pid"]) == [3, 9000, 70, 1]


def test_every_function_of_the_malloc_family_is_seen():
    record(compiled("family.c"), "every-allocator")
    assert figures(summary()) == [9, 511, 511, 9]


def test_a_failed_realloc_keeps_the_old_block():
    record(compiled("family.c"), "failures")
    assert figures(summary()) == [2, 1500, 1000, 1]


def test_anonymous_mappings_are_cut_moved_and_replaced():
    record(compiled("family.c"), "mappings")
    assert figures(summary(), "mmap") == [4, 108 * PAGE, 28 * PAGE, 3]


@pytest.mark.parametrize("provider", ["libstdc++", "another allocator"])
def test_new_and_delete_are_counted_once(provider):
    preload = str(SHIM)
    if provider == "another allocator":
        preload += f":{compiled('own_new.cpp', '-shared', '-fPIC', '-Wno-sized-deallocation')}"
    made = beyond_libc(compiled("news.cpp", "-std=c++17"), count=100, LD_PRELOAD=preload)
    assert (made["allocations"], made["live_blocks"], made["live_bytes"]) == (1200, 400, 135_500)


def test_new_works_when_the_cpp_library_is_loaded_late_and_locally():
    library = compiled("news.cpp", "-std=c++17", "-shared", "-fPIC")
    job = "import ctypes, sys\nnews = ctypes.CDLL(sys.argv[1]); rounds = news.rounds\n"
    job += "assert rounds(100) == 0\nassert news.exhaust() == 0"
    record(sys.executable, "-c", job, library)
    assert by_line(rows(summary(), "live", "heap"))[3] == (135_500, 400)


@pytest.mark.parametrize("clock", ["auto", "monotonic"])
def test_blocks_that_change_threads_at_once_keep_their_order(clock):
    made = beyond_libc(compiled("threads.c"), "relay", count=1_000_000, MEMSHIM_CLOCK=clock)
    assert (made["allocations"], made["live_bytes"]) == (4_000_000, 0)
    assert made["peak_bytes"] <= 3 * 4000


def test_more_threads_than_seats_and_thousands_of_short_ones_lose_nothing():
    made = beyond_libc(compiled("threads.c"), "crowd", count=1)
    assert (made["allocations"], made["live_bytes"]) == (2300 * 100, 2300 * 1000)


def test_a_tight_loop_loses_nothing():
    storm = compiled(ROOT / "bench/workloads/malloc_storm.c", "-O2")
    record(storm, 4, 4)
    libc = pool(summary(), "heap")
    truth = json.loads(record(storm, 4, 12_000_000).stdout)
    found = summary()
    assert found["lost_events"] == 0
    assert pool(found, "heap")["allocations"] - (libc["allocations"] - 4) == truth["allocs"]
    assert pool(found, "heap")["live_bytes"] == libc["live_bytes"]


def test_what_a_signal_handler_allocates_inside_a_hook_is_counted_as_lost():
    command = [compiled("threads.c"), "signals", "2000000"]
    output = subprocess.check_output(command, env=environment(LD_PRELOAD=SHIM), timeout=60)
    (pairs,) = struct.unpack("l", output)
    found = summary()
    assert found["lost_events"] > 0
    assert pool(found, "heap")["allocations"] + found["lost_events"] / 2 == pairs
    assert pool(found, "heap")["estimated"]


def test_a_malloc_in_front_of_ours_is_reported():
    record(compiled("family.c"), "mappings", LD_PRELOAD=f"libc.so.6:{SHIM}")
    assert "Put libmemshim.so first" in " ".join(text().split())
