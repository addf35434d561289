"""How to start a workload under each tool."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
RELEASE = HERE.parent / "target" / "release"
# The folder of another build, such as the last release, which is then measured as the tool "other".
OTHER_BUILD = os.environ.get("BENCH_OTHER_BUILD")
OUR_TOOLS = ["memshim", "sampled", *(["other"] if OTHER_BUILD else [])]
TOOLS = ["bare", *OUR_TOOLS, "memray", "heaptrack", "torch.profiler"]
WORKLOADS = ["tiny_ops", "gpt_train", "resnet_train", "malloc_storm"]


def prepare(name: str, steps: int | None, folder: Path) -> list[str]:
    """The script and arguments of a workload. A step of the storm is 100,000 allocations."""
    if name not in WORKLOADS:
        sys.exit(f"there is no workload {name!r}; choose from {', '.join(WORKLOADS)}")
    if name != "malloc_storm":
        return [str(HERE / "workloads" / f"{name}.py"), *([f"--steps={steps}"] if steps else [])]
    library = folder / "malloc_storm.so"
    source = HERE / "workloads" / "malloc_storm.c"
    subprocess.run(["cc", "-O2", "-pthread", "-shared", "-fPIC", source, "-o", library], check=True)
    allocations = [str(steps * 100_000)] if steps else []
    return [str(HERE / "workloads" / "call_main.py"), str(library), "4", *allocations]


def build_of(tool: str) -> Path:
    return Path(OTHER_BUILD).resolve() if OTHER_BUILD and tool == "other" else RELEASE


def launch(tool: str, workload: list[str], trace: Path) -> tuple[list[str], dict[str, str]]:
    """The command and its environment, with the tool's default settings."""
    unwanted = ("MEMSHIM", "PYTHONDONTWRITEBYTECODE")
    environment = {name: text for name, text in os.environ.items() if not name.startswith(unwanted)}
    environment["OMP_NUM_THREADS"] = "1"
    command = [sys.executable]
    if tool in OUR_TOOLS:
        shim = str(build_of(tool) / "libmemshim.so")
        environment.update(LD_PRELOAD=shim, MEMSHIM_OUT=str(trace), MEMSHIM_QUIET="1")
        environment["MEMSHIM_HEAP"] = "sampled" if tool == "sampled" else "exact"
    elif tool == "memray":
        command += ["-m", "memray", "run", "--quiet", "--output", str(trace)]
    elif tool == "heaptrack":
        if not shutil.which("heaptrack"):
            sys.exit("heaptrack was not found; install it, or leave it out with --tools")
        command = ["heaptrack", "--output", str(trace), *command]
    elif tool == "torch.profiler":
        environment["BENCH_PROFILER"] = "1"
    return command + workload, environment


def summarize(tool: str, trace: Path) -> list[str] | None:
    """The command that prints the tool's summary."""
    if tool in OUR_TOOLS:
        return [str(build_of(tool) / "memanalyze"), str(trace)]
    return [sys.executable, "-m", "memray", "summary", str(trace)] if tool == "memray" else None
