"""The faults of workloads/cases, which were rebuilt from public reports, and their cures."""

import json
import sys

import pytest
from harness import TESTS, line_with, pool, record, slow_but, summary, text

FOLDER = TESTS / "workloads/cases"
CASES = {
    case["file"][:-3]: case for case in json.loads((FOLDER / "cases.json").read_text())["cases"]
}

# The path and the kind. None where Python does not hold the memory.
HOLDERS = {
    "metric_sum_keeps_graph": ("error_sum", "autograd graph"),
    "stream_state_not_detached": ("detector.state", "autograd graph"),
    "hook_added_each_step": ("model[1]._forward_hooks[*].__self__.activation", "hook"),
    "view_pins_storage": ("rows[*]", "view"),
    "epoch_history_never_cleared": ("trainer.history[*]", "list"),
    "c_buffer_never_freed": None,
    "conv_cache_per_shape": None,
    "word_cache_unbounded": ("tokenizer.known[*]", "dict"),
    "loader_batches_kept": ("seen[*]", "list"),
    "cycle_waits_for_gc": ("Request.prepare", "cycle"),
}


def verdict(name, *arguments, **variables):
    record(sys.executable, FOLDER / f"{name}.py", *arguments, **variables)
    return summary("trace.bin", "--top", "5")


@pytest.mark.parametrize("name", HOLDERS)
def test_a_fault_is_one_finding_with_its_line_rate_and_holder(name):
    case, found = CASES[name], verdict(name)
    (finding,) = found["leaks"] + found["diagnoses"]
    assert finding.get("kind") == ("reference-cycle" if case["expect"] == "cycle" else None)
    assert finding["site"]["line"] == line_with(FOLDER / case["file"], "# ALLOCATES")
    holder = finding["holder"]
    assert (holder and (holder["path"], holder["kind"])) == HOLDERS[name]
    assert finding["pool"] == case["pool"]
    growth = sum(line["bytes_per_step"] for line in [finding, *finding.get("others", [])])
    per_iteration = growth * found["steps"] / case["iterations"]
    slack = 0.05 if case["exact"] else 0.5
    assert per_iteration == pytest.approx(case["bytes_per_iteration"], rel=slack)
    assert max(map(len, text().splitlines())) <= 100


def test_one_long_input_is_a_peak_and_no_leak():
    case, found = CASES["attention_matrix_peak"], verdict("attention_matrix_peak")
    assert (found["leaks"], found["diagnoses"]) == ([], [])
    largest = next(row for row in found["peak"] if row["pool"] == "cpu-tensors")
    assert largest["site"]["line"] == line_with(FOLDER / case["file"], "# ALLOCATES")
    assert (largest["bytes"], largest["blocks"]) == (case["peak_bytes"], case["peak_blocks"])
    assert pool(found, "cpu-tensors")["peak_step"] == 41


@pytest.mark.parametrize("name", slow_but(CASES, "replay_buffer_plateau", "cycle_waits_for_gc"))
def test_a_fixed_or_healthy_job_has_no_finding(name):
    found = verdict(name, *([] if CASES[name]["expect"] == "healthy" else ["--fixed"]))
    assert (found["leaks"], found["diagnoses"]) == ([], [])


def advised(finding):
    return dict(word.rstrip(".,").split("=") for word in finding["advice"].split() if "=" in word)


def test_holes_in_the_heap_are_named_and_the_advised_setting_cures_them():
    def resident(found):
        return found["processes"][0]["peak_rss_bytes"]

    name, setting = "small_results_fragment_heap", {"MALLOC_MMAP_THRESHOLD_": "65536"}
    after = verdict(name, **setting)
    # With or without memshim, about half of this job's runs are lucky. The kernel says which.
    runs = (verdict(name) for _ in range(20))
    before = next(found for found in runs if resident(found) > resident(after) + (100 << 20))
    (holes,) = before["leaks"] + before["diagnoses"]
    assert (holes["kind"], advised(holes), after["diagnoses"]) == (
        "heap-fragmentation",
        setting,
        [],
    )
    assert holes["site"]["line"] == line_with(FOLDER / f"{name}.py", "# ALLOCATES")
    assert holes["holder"]["path"] == "matches[*]"
    assert holes["bytes"] == pytest.approx(resident(before) - resident(after), rel=0.5)
    books = before["processes"][0]["resident"]
    parts = ["file_bytes", "heap_bytes", "heap_free_bytes", "python_bytes", "unexplained_bytes"]
    assert sum(books[part] for part in parts) == books["rss_bytes"]
    assert books["heap_free_bytes"] > 0.5 * holes["bytes"]


@pytest.mark.slow
def test_the_advised_setting_cures_the_cache_by_shape():
    (leak,) = verdict("conv_cache_per_shape")["leaks"]
    assert verdict("conv_cache_per_shape", **advised(leak))["leaks"] == []
