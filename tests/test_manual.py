"""The manual's commands run, and its links lead somewhere."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import MEMANALYZE, ROOT, record, run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

# These have tests of their own, since they need a terminal or take minutes.
ELSEWHERE = ("pip install", "memanalyze watch")


def commands(page):
    blocks = re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [line for line in "".join(blocks).splitlines() if not line.startswith(ELSEWHERE)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder: the example, shortened; its cure; and a trace."""
    folder = tmp_path_factory.mktemp("project")
    job = (ROOT / "examples/train.py").read_text().replace("= 300,", "= 60,")
    (folder / "train.py").write_text(job)
    (folder / "healthy.py").write_text(job.replace("history.append((logits.detach(), labels))", ""))
    record(sys.executable, folder / "train.py", MEMSHIM_OUT=folder / "trace.bin")
    return folder


@pytest.mark.parametrize(
    "page",
    # The commands for developers are the ones that run these tests.
    [page for page in PAGES if commands(page) and page.stem not in ("testing", "performance")],
    ids=lambda page: page.stem,
)
def test_every_command_of_a_page_works_as_typed(page, project):
    shutil.copytree(project, ".", dirs_exist_ok=True)
    folders = [MEMANALYZE.parent, Path(sys.executable).parent, os.environ["PATH"]]
    installed = {"PATH": ":".join(map(str, folders)), "LD_LIBRARY_PATH": MEMANALYZE.parent}
    for command in commands(page):
        done = run("bash", "-c", command, **installed)
        assert re.search("wrote|recording to", done.stderr) or done.stdout, command
        assert "help:" not in done.stderr, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        anchors = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert anchor in ["", *anchors], (file, anchor)
