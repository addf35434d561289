"""What keeps a leak alive, and what looking for it does to the job."""

import json
import sys
from pathlib import Path

import interpreters
import pytest
from harness import MIB, TESTS, conda_python, line_with, record, summary, text
from versions import TORCHES, environment_of

JOB = TESTS / "jobs/holders.py"


def holders(found):
    findings = [*found["leaks"], *found["diagnoses"]]
    lines = [line for finding in findings for line in [finding, *finding.get("others", [])]]
    return {
        line["source"].partition("# ")[2]: line["holder"]
        and (line["holder"]["path"], line["holder"]["kind"])
        for line in reversed(lines)
    }


@pytest.mark.parametrize("version", interpreters.VERSIONS)
def test_each_kind_of_holder_is_named_and_the_job_is_untouched(version):
    report = json.loads(record(conda_python(version) / "python", JOB).stdout)
    assert (report["calls"], report["kept"]) == ([], False)
    found = summary()
    named = holders(found)
    assert named == {
        "cache": ("remember<dict>", "cache"),
        "traceback": ("errors[*]<traceback>", "traceback"),
        "slot": ("slotted.recent[*]", "list"),
        "key": ('state["log"][*]', "list"),
        "class": ("Registry.seen[*]", "deque"),
        "objects": ("words[*]", "set"),
        "thread": ("inbox[*]", "list"),
        "cycle": ("Loop.again", "cycle"),
    }
    (objects,) = (leak for leak in found["leaks"] if leak["pool"] == "python")
    assert (objects["site"]["line"], objects["estimated"]) == (line_with(JOB, "# objects"), True)
    (row,) = (r for r in found["peak"] if r["pool"] == "python" and r["site"] == objects["site"])
    assert row["bytes"] == pytest.approx(report["strings"], rel=0.15)


def test_with_the_search_turned_off_no_holder_is_named():
    record(sys.executable, JOB, MEMSHIM_HOLDERS="false")
    named = holders(summary())
    assert (len(named), set(named.values())) == (8, {None})
    assert "held by   unknown" in text()


def test_looking_copies_no_pages_that_a_fork_shares():
    Path("job.py").write_text("""import json, os, time
def dirty():
    with open("/proc/self/smaps_rollup") as lines:
        return next(int(line.split()[1]) << 10 for line in lines if "Private_Dirty" in line)
table = json.loads(str([[number, 1.5] for number in range(500_000)]))
reader, writer = os.pipe()
if not os.fork():
    os.close(writer); os.read(reader, 1); os._exit(0)
import gc; gc.disable()
before, kept = dirty(), []
for _ in range(200):
    kept.append(bytes(10_000))
    time.sleep(0.005)
print(dirty() - before)
""")
    grown = int(record(sys.executable, "job.py").stdout)
    assert [leak["holder"]["path"] for leak in summary()["leaks"]] == ["kept[*]"]
    assert grown < 10 * MIB, "the table has 70"


TORCH_JOB = """import threading, time, numpy, torch
from torch.utils.checkpoint import checkpoint
calls = []
class Loud(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), options=None):
        calls.append(function.__name__)
        return super().__torch_function__(function, types, arguments, options)
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(context, value):
        context.save_for_backward(value)
        return value * 2
def again(value):
    calls.append("ran")
    return value.sin()
def work():
    weight = torch.ones(20_000, requires_grad=True)
    loud, total, scalars, slices = (weight * 2).as_subclass(Loud), 0, [], []
    saved = checkpoint(again, weight, use_reentrant=False)
    calls.clear()
    for index in range(300):
        total = total + Twice.apply(weight + 1).sum()  # graph
        slices.append(numpy.ones(10_000)[:5])  # array
        if index % 2 == 0:
            scalars.append(torch.zeros(()))  # four bytes
        time.sleep(0.002)
    print(calls)
worker = threading.Thread(target=work); worker.start(); worker.join()
"""


def check_torch_job(python, **variables):
    Path("job.py").write_text(TORCH_JOB)
    assert record(python, "job.py", **variables).stdout == "[]\n"
    assert holders(summary()) == {
        "graph": ("total", "autograd graph"),
        "array": ("slices[*].base", "list"),
        "four bytes": ("scalars[*]", "list"),
    }


def test_tensors_on_a_thread_that_the_main_thread_waits_for():
    check_torch_job(sys.executable)


@pytest.mark.slow
@pytest.mark.parametrize("version", TORCHES, ids=str)
def test_graphs_in_other_versions_of_torch(version):
    python, standin = environment_of(version)
    check_torch_job(python, **standin)
