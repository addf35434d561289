"""Runs each workload bare, under memshim and under memray, and prints the cost as ratios.

The three take turns within every round, so that a change in the machine's speed hits all alike.
Each figure is the best round of a tool over the best bare round.
"""

import argparse
import bisect
import ctypes
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from tools import RELEASE, TOOLS, WORKLOADS, launch, prepare

PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Costs:
    """Seconds. `step` is the tenth percentile of a step's CPU time, or the loop's with no steps."""

    step: float
    loop_cpu: float
    loop_cpu_with_recorder: float
    loop_wall: float
    startup_cpu: float
    startup_cpu_with_recorder: float
    trace_bytes: int


COLUMNS = {
    "step": "step p10",
    "loop_cpu": "loop CPU",
    "loop_cpu_with_recorder": "+recorder",
    "loop_wall": "loop wall",
    "startup_cpu": "start-up",
    "startup_cpu_with_recorder": "+recorder",
}


class RecorderClock(threading.Thread):
    """Samples the CPU time of the recorder, which this process adopts as an orphan."""

    def __init__(self, job: int) -> None:
        super().__init__(daemon=True)
        self.job = job
        self.recorder: int | None = None
        self.samples = [(0.0, 0.0)]
        self.done = threading.Event()

    def run(self) -> None:
        children = Path(f"/proc/self/task/{os.getpid()}/children")
        while not self.done.wait(0.02):
            if self.recorder is None:
                others = set(map(int, children.read_text().split())) - {self.job}
                self.recorder = next(iter(others), None)
            else:
                cpu_ns = Path(f"/proc/{self.recorder}/schedstat").read_text().split()[0]
                self.samples.append((time.monotonic(), int(cpu_ns) / 1e9))

    def finish(self) -> None:
        self.done.set()
        self.join()
        if self.recorder is not None:
            os.waitpid(self.recorder, 0)

    def at(self, moment: float) -> float:
        """The first sample from `moment` on."""
        index = bisect.bisect_left(self.samples, (moment, 0.0))
        return self.samples[min(index, len(self.samples) - 1)][1]


def measure(tool: str, workload: list[str], trace: Path) -> Costs:
    command, environment = launch(tool, workload, trace)
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout is not None
        recorder = RecorderClock(job.pid)
        recorder.start()
        line = job.stdout.readline()
        loop_end = time.monotonic()
    recorder.finish()
    if job.returncode != 0:
        sys.exit(f"{' '.join(command)} failed with exit code {job.returncode}")
    if tool == "memshim":
        summary = subprocess.check_output([RELEASE / "memanalyze", trace, "--json", "--top", "0"])
        if json.loads(summary)["lost_events"] or recorder.recorder is None:
            sys.exit("memshim lost events or had no recorder, so its cost would look too low")

    result = json.loads(line)
    before_loop = recorder.at(loop_end - result["loop_s"])
    trace_bytes = trace.stat().st_size if trace.exists() else 0
    trace.unlink(missing_ok=True)
    return Costs(
        step=result.get("step_p10_s", result["loop_cpu_s"]),
        loop_cpu=result["loop_cpu_s"],
        loop_cpu_with_recorder=result["loop_cpu_s"] + recorder.at(loop_end) - before_loop,
        loop_wall=result["loop_s"],
        startup_cpu=result["startup_cpu_s"],
        startup_cpu_with_recorder=result["startup_cpu_s"] + before_loop,
        trace_bytes=trace_bytes,
    )


def report(name: str, rounds: dict[str, list[Costs]]) -> None:
    def best(tool: str, field: str) -> float:
        return float(min(getattr(costs, field) for costs in rounds[tool]))

    def spread(field: str) -> float:
        values = sorted(getattr(costs, field) for costs in rounds["bare"])
        return float(values[len(values) // 2] / values[0] - 1)

    seconds = "".join(f"{best('bare', field):>10.4g}s" for field in COLUMNS)
    print(f"{name:<14}{'bare':<8}{seconds}")
    print(f"{'':<14}{'noise':<8}" + "".join(f"{spread(field):>11.1%}" for field in COLUMNS))
    for tool in TOOLS[1:]:
        ratios = "".join(f"{best(tool, field) / best('bare', field):>10.2f}x" for field in COLUMNS)
        size = best(tool, "trace_bytes") / 2**20
        print(f"{'':<14}{tool:<8}{ratios}{size:>8.2f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, help="in place of each workload's own length")
    args = parser.parse_args()

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    print(f"{'':<22}" + "".join(f"{title:>11}" for title in COLUMNS.values()) + f"{'trace':>12}")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.workloads or WORKLOADS:
            workload = prepare(name, args.steps, Path(folder))
            rounds: dict[str, list[Costs]] = {tool: [] for tool in TOOLS}
            for _ in range(args.rounds):
                for tool in TOOLS:
                    rounds[tool].append(measure(tool, workload, Path(folder, "trace.bin")))
            report(name, rounds)
    print("noise: how far the median bare round is above the best")


if __name__ == "__main__":
    main()
