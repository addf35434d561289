"""`diff` and `check`."""

import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import MEMANALYZE, TESTS, compiled, line_with, pool, record, run, summary, text

JOB = TESTS / "jobs/planted.py"
LEAKS = line_with(JOB, "# LEAKS")


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    """The same job without its leak, in another folder, and with every line three further down."""
    folder = tmp_path_factory.mktemp("fixed")
    (folder / JOB.name).write_text("\n" * 3 + JOB.read_text())
    record(sys.executable, folder / JOB.name, "--fixed", MEMSHIM_OUT=folder / "trace.bin")
    return folder / "trace.bin"


def changes(*arguments):
    return json.loads(text("diff", *arguments, "--json"))


def test_a_fix_shows_at_its_line_although_every_line_has_moved(planted, fixed):
    found = changes(planted, fixed, "--pool", "cpu-tensors")
    (row,) = found["rows"]
    assert (row["old_site"]["line"], row["new_site"]["line"]) == (LEAKS, LEAKS + 3)
    assert (row["peak_change_bytes"], row["live_change_bytes"]) == (-59 * 40_000, -99 * 40_000)
    assert [(leak["old"]["site"]["line"], leak["new"]) for leak in found["leaks"]] == [
        (LEAKS, None)
    ]

    report = text("diff", planted, fixed, "--svg", "charts")
    assert re.search(f"FIXED  planted.py:{LEAKS} ", report)
    assert f"planted.py:{LEAKS + 3} (was :{LEAKS})" in report
    assert "NEW LEAK" in text("diff", fixed, planted)
    title = ElementTree.parse("charts/diff.svg").getroot()[0].text
    assert title == "The peak of cpu-tensors went from 22.4 MiB to 20.1 MiB"


def test_like_lines_pair_in_their_order_and_an_edited_line_with_itself():
    old = "kept = []\nkept += [bytes(1 << 20)]\nkept += [bytes(1 << 20)]\nlast = bytes(5 << 20)\n"
    for name, source in ("old", old), ("new", "\n" + old.replace("5 <<", "7 <<")):
        Path("job.py").write_text(source)
        record(sys.executable, "job.py", MEMSHIM_OUT=name)
    rows = [row for row in changes("old", "new")["rows"] if abs(row["live_change_bytes"]) > 99_999]
    assert [
        (r["old_site"]["line"], r["new_site"]["line"], r["live_change_bytes"]) for r in rows
    ] == [(4, 5, 2 << 20)]


def test_a_trace_does_not_differ_from_itself(planted):
    assert changes(planted, planted)["rows"] == []
    assert "STILL LEAKS" in text("diff", planted, planted)


def check(*arguments):
    done = run(MEMANALYZE, "check", *arguments, check=False)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


def test_a_budget_holds_to_the_byte(planted):
    peak = pool(summary(planted), "cpu-tensors")["peak_bytes"]
    assert check(planted, "--max-peak", f"cpu-tensors={peak}", "--max-peak", "rss=8G")[0] == 0
    code, said = check(planted, "--max-peak", f"cpu-tensors={peak - 1}", "--max-peak", "rss=8G")
    assert (code, said[:4], f"{peak:,} B" in said, "torch.empty(20" in said) == (
        1,
        "FAIL",
        True,
        True,
    )
    assert check(planted, "--max-peak", "rss=100M")[0] == 1


def test_a_budget_can_name_one_device():
    trace = TESTS / "traces/format-1.bin"
    codes = [check(trace, "--max-peak", f"cuda-tensors{at}=100M")[0] for at in ("", ":0", ":1")]
    assert codes == [1, 1, 0]


def test_the_gate_stops_a_leak_and_passes_its_fix(planted, fixed):
    code, said = check(planted, "--no-leaks")
    assert (code, f"planted.py:{LEAKS}" in said) == (1, True)
    assert check(fixed, "--no-leaks") == (0, "PASS no leak was found")
    (row,) = json.loads(text("check", fixed, "--no-leaks", "--json"))["rows"]
    assert (row["check"], row["outcome"]) == ("no-leaks", "passed")


def test_what_cannot_be_known_does_not_pass(fixed):
    Path("cut").write_bytes(fixed.read_bytes()[:-9000])
    record(compiled("family.c"), "every-allocator", MEMSHIM_HEAP="off")
    for arguments, why in [
        (["cut", "--max-peak", "heap=9G"], "does not reach the job's end"),
        (["trace.bin", "--max-peak", "heap=9G"], "not all of that memory was recorded"),
        (["trace.bin", "--no-leaks"], "too short"),
    ]:
        code, said = check(*arguments)
        assert (code, why in said) == (1, True)


@pytest.mark.parametrize(
    "gate", ["", "--max-peak=heap", "--max-peak=hep=1G", "--max-peak=heap:0=1G"]
)
def test_a_gate_that_makes_no_sense_exits_2(gate, planted):
    assert check(planted, *gate.split())[0] == 2
