"""Native stacks, against programs whose leaking function is known."""

import os
import shutil
import sys

import pytest
from harness import TESTS, compiled, line_with, record, rows, summary, text

SOURCE = TESTS / "programs/leaky.c"
SITE = (str(SOURCE), line_with(SOURCE, "// LEAKS"), "decode_frame")


def place(frame):
    return frame["file"], frame["line"], frame["function"]


@pytest.mark.parametrize(
    ("size", "everywhere", "sampled"), [(50_000, 0, False), (100, 0, True), (100, 1, False)]
)
def test_a_leak_in_a_c_program_has_its_function_and_line(size, everywhere, sampled):
    record(compiled("leaky.c", "-g", "-fomit-frame-pointer"), size, MEMSHIM_NATIVE=everywhere)
    (leak,) = summary()["leaks"]
    assert (place(leak["site"]), leak["site_is_sampled"]) == (SITE, sampled)
    assert [frame["function"] for frame in leak["stack"][-2:]] == ["main", "decode_frame"]
    assert leak["bytes"] == pytest.approx(200 * 100_000, rel=0.05), "a sample stands for all"


def test_on_request_an_extension_has_its_frames_below_those_of_python():
    library = compiled("leaky.c", "-g", "-shared", "-fPIC")
    job = f"import ctypes\nctypes.CDLL('{library}').decode_frame(9 << 20)"
    for everywhere, innermost in [(0, ("<string>", 2, "<module>")), (1, SITE)]:
        record(sys.executable, "-c", job, MEMSHIM_NATIVE=everywhere)
        row = rows(summary("trace.bin", "--top", "1"), "live", "heap")[0]
        assert (place(row["stack"][0]), row["site"]["line"]) == (("<string>", 2, "<module>"), 2)
        assert place(row["stack"][-1]) == innermost


def test_a_program_that_was_rebuilt_gives_addresses_and_no_wrong_name():
    shutil.copy(compiled("leaky.c", "-g", "-fomit-frame-pointer"), "job")
    record("./job", 50_000)
    os.remove("job")
    shutil.copy(compiled("family.c"), "job")
    site = summary()["leaks"][0]["site"]
    assert (site["function"], site["line"]) == (hex(site["offset"]), None)
    assert f"job+{hex(site['offset'])} keeps" in text()
