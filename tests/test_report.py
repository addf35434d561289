"""The report, in headless Chromium with no network."""

import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import MEMANALYZE, MIB, TESTS, line_with, record, run, summary, text
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

JOB = TESTS / "jobs/planted.py"
LEAKS, SPIKES = (f"planted.py:{line_with(JOB, mark)}" for mark in ("# LEAKS", "# SPIKES"))


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a trace's page, copied away from its charts. It must neither complain nor fetch."""
    troubles = []

    def visit(trace, width=1000, **options):
        text("report", trace, "-o", "report")
        alone = Path(shutil.copy("report/index.html", "alone.html")).resolve()
        assert alone.stat().st_size < 5_000_000
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        for event in "console", "pageerror", "dialog":
            page.on(event, lambda what: troubles.append(what))
        page.on("request", lambda to: to.url == alone.as_uri() or troubles.append(to.url))
        page.goto(alone.as_uri())
        return page

    yield visit
    assert troubles == []


def alive(page):
    rows = page.locator("#timeline tbody tr").all()
    cells = [row.locator("td").all() for row in rows]
    return {line.inner_text(): int(size.get_attribute("data-value")) for size, line, _ in cells}


def shown_time(page):
    page.wait_for_timeout(100)
    plot = page.locator(".plot")
    return float(plot.get_attribute("data-to")) - float(plot.get_attribute("data-from"))


def test_the_verdict_comes_first_and_the_timeline_zooms_and_answers_a_click(visit, planted):
    page = visit(planted)
    assert page.locator("h1").inner_text().startswith(f"Leak at {LEAKS}")
    assert "kept[*]" in page.locator("main > :first-child article").first.inner_text()
    page.locator("#timeline select").select_option("cpu-tensors")
    assert (alive(page)[SPIKES], alive(page)[LEAKS]) == (20 * MIB, 60 * 40_000)

    over, before = page.locator(".u-over"), shown_time(page)
    over.scroll_into_view_if_needed()
    box = over.bounding_box()
    page.mouse.move(box["x"] + box["width"] * 0.25, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] * 0.75, box["y"] + 50, steps=5)
    page.mouse.up()
    assert shown_time(page) == pytest.approx(before / 2, rel=0.05)

    page.get_by_text("Go to the peak").click()
    for _ in range(2):
        page.get_by_text("Zoom in").click()
    assert shown_time(page) == pytest.approx(before / 32, rel=0.05)
    while shown_time(page) > 0.03:
        page.get_by_text("Zoom in").click()
    over.click(position={"x": box["width"] * 0.05, "y": 50})
    steps = int(re.search(r"after step (\d+)", page.locator("#timeline h3").inner_text())[1])
    assert alive(page)[LEAKS] in (steps * 40_000, (steps + 1) * 40_000)
    assert (steps <= 60, SPIKES in alive(page)) == (True, False)


def test_tables_sort_and_filter(visit, planted):
    table = visit(planted).locator("#peak")

    def sizes():
        cells = table.locator("tbody tr:visible td:first-child").all()
        return [int(cell.get_attribute("data-value")) for cell in cells]

    unsorted = sizes()
    for descending in True, False:
        table.get_by_role("button", name="size").click()
        assert sizes() == sorted(unsorted, reverse=descending) != unsorted
    table.locator("input").fill("cpu-tensors empty(20")
    assert sizes() == [20 * MIB]


def test_the_flame_graph_folds_imports_and_libraries_and_zooms(visit, planted):
    page = visit(planted)
    page.locator("#flame select").select_option("heap at its peak")
    boxes = page.locator("#flame .boxes button")
    names = {name.rsplit("  ", 1)[0] for name in boxes.all_text_contents()}
    assert {"heap", "imports", f"{SPIKES} <module>", "aten::empty"} <= names
    assert all(name.startswith("planted.py") for name in names if ".py:" in name)
    boxes.filter(has_text=SPIKES).click()
    assert len({round(box.bounding_box()["width"]) for box in boxes.all()}) == 1
    assert boxes.count() == 3


def test_a_site_has_one_colour_in_the_tables_and_in_every_chart(visit, planted):
    page = visit(planted)
    swatch = page.locator("#live td", has_text=LEAKS).first.locator("i").get_attribute("style")
    colour = swatch.removeprefix("background:")
    for name in "leaks", "peak", "flame":
        assert page.locator(f"[data-chart='{name}.svg'] [fill='{colour}']").count() > 0
    other = page.locator("#peak td", has_text=SPIKES).first.locator("i").get_attribute("style")
    assert other != swatch


def luminance(colour):
    parts = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_fits_a_phone_and_its_text_has_contrast(visit, planted, scheme):
    page = visit(planted, width=375, color_scheme=scheme)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    paper = luminance(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert (paper < 0.1) == (scheme == "dark")
    inks = page.evaluate("""[...document.querySelectorAll('h1, b, dt, td, a, .faint, svg text')]
        .map(node => getComputedStyle(node)[node.tagName == 'text' ? 'fill' : 'color'])""")
    for ink in map(luminance, set(inks)):
        assert max(ink / paper, paper / ink) >= 4.5


def test_no_label_of_a_chart_is_clipped(visit, planted):
    assert (
        visit(planted).evaluate("""[...document.querySelectorAll('svg text')].filter(text => {
        const [own, chart] = [text, text.ownerSVGElement].map(node => node.getBoundingClientRect());
        return own.width && (own.left < chart.left || own.right > chart.right
            || own.bottom > chart.bottom);
    }).map(text => text.textContent)""")
        == []
    )


def test_strange_names_stay_text_in_the_page_the_charts_and_the_markdown(visit, strange):
    page = visit(strange)
    assert page.locator("script").count() == 3
    assert page.locator("img, header b, td b").count() == 0
    name = "=1+1</script><script>alert(1)</script><img src=x>&amp;\"'`|;*a*[b](c)\\u{1b}[2J"
    for part in "#verdict", "#modules", "#flame":
        assert name in page.locator(part).inner_text()
    assert "=<b>&\"'|\\u{7}\\xff.py" in page.locator("#timeline").inner_text()

    for chart in Path("report").glob("*.svg"):
        tags = {node.tag.split("}")[1] for node in ElementTree.parse(chart).iter()}
        assert not tags & {"script", "img", "b"}
    markdown = Path("report/report.md").read_text()
    assert not re.search("[\x00-\x09\x0b-\x1f]", markdown)
    page.set_content(
        re.sub(
            '<img src="\\w+.svg".*', "", MarkdownIt("js-default", {"html": True}).render(markdown)
        )
    )
    assert page.locator("script, img, a, b, td em").count() == 0
    assert name in page.locator("table", has_text="activations").inner_text()


def test_the_page_of_a_trace_with_a_crowd_of_long_names_stays_small(visit):
    job = "import os, time\nkept = [[] for _ in range(400)]\n"
    job += "name = lambda i: '<' * 900 + str(i)\n"
    job += "code = [compile(f'kept[{i}].append(bytes(2000 + s))', name(i) + '.py', 'exec')"
    job += " for i in range(400)]\nfor child in range(14):\n    if not os.fork():\n"
    job += "        for s in range(2100):\n            for one in code[: 400 if s < 9 else 25]:"
    job += " exec(one)\n        os._exit(0)\n    os.wait()"
    record(sys.executable, "-c", job)
    assert visit("trace.bin").locator("#timeline option").count() > 1


def test_any_trace_gets_a_report_and_no_file_of_the_users_is_lost(visit, planted):
    text("report", planted, "-o", "report")
    record("true")
    assert visit("trace.bin").locator("h1").inner_text() == "Too short to find leaks"
    assert sorted(path.name for path in Path("report").iterdir()) == ["index.html", "report.md"]
    Path("index.html").write_text("my site")
    done = run(MEMANALYZE, "report", planted, "-o", ".", check=False)
    assert (done.returncode, Path("index.html").read_text()) == (2, "my site")


@pytest.mark.parametrize("edit", [Path.unlink, lambda path: path.write_text("wrong = 0\n" * 99)])
def test_a_trace_without_its_sources_gives_the_same_findings(edit):
    Path("there").mkdir()
    job = Path("there/job.py")
    loop = "for _ in range(200):\n kept.append(bytes(99_000))\n time.sleep(0.002)"
    job.write_text(f"import time\nkept = []\n{loop}")
    record(sys.executable, job, MEMSHIM_OUT="there/trace.bin")
    text("report", "there/trace.bin", "-o", "before")
    before = summary("there/trace.bin")
    assert "kept.append" in before["leaks"][0]["source"]
    edit(job)
    shutil.move("there/trace.bin", "here.bin")
    text("report", "here.bin", "-o", "after")
    assert {**summary("here.bin"), "traces": None} == {**before, "traces": None}
    assert Path("after/report.md").read_text() == Path("before/report.md").read_text()
