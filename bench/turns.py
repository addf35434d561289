"""Keeps a process of each tool alive, and lets them take a few steps each in turn.

A turn is so short that a change in the machine's speed hits all alike. The figure is the median,
over the turns, of a tool's fastest step over the bare job's. It leaves out the recorder.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tools import OUR_TOOLS, WORKLOADS, launch, prepare

TOOLS = ["bare", *OUR_TOOLS, "memray"]


def turn(job: "subprocess.Popen[str]") -> float:
    assert job.stdin is not None and job.stdout is not None
    print(file=job.stdin, flush=True)
    return float(job.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", default=WORKLOADS[:3])
    parser.add_argument("--seconds", type=float, default=40, help="for each workload")
    args = parser.parse_args()

    print(f"{'':<14}{'bare, a step':>14}{'turns':>7}" + "".join(f"{t:>10}" for t in TOOLS[1:]))
    for name in args.workloads:
        if name not in WORKLOADS[:3]:
            parser.error(f"choose from {', '.join(WORKLOADS[:3])}")
        with ExitStack() as stack:
            folder, jobs = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
            for tool in TOOLS:
                command, environment = launch(tool, prepare(name, None, folder), folder / tool)
                environment.update(BENCH_TURNS="1", PYTHONHASHSEED="0")
                pipe = subprocess.PIPE
                job = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, text=True)
                jobs.append(stack.enter_context(job))
            for job in jobs:
                turn(job)
            turns, end = [], time.monotonic() + args.seconds
            while time.monotonic() < end:
                turns.append([turn(job) for job in jobs])
        ratios = [statistics.median(t[index] / t[0] for t in turns) for index in range(len(TOOLS))]
        bare = statistics.median(times[0] for times in turns)
        cells = "".join(f"{ratio:>9.3f}x" for ratio in ratios[1:])
        print(f"{name:<14}{bare * 1e3:>11.2f} ms{len(turns):>7}{cells}", flush=True)


if __name__ == "__main__":
    main()
