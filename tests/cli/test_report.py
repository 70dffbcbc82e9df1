"""The report, in a real browser."""

import shutil
from dataclasses import replace

import pytest

from tests.store.records import GPU, store_result
from tests.support import ROOT, sql, tune, tune_json
from tests.tuning.ranges.staircase import tune_range

FLAGS = "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"
MARKS = {"speedups-0": ".bars .point", "roofline-0": ".points .point", "tiles": ".hm image", "funnel": ".bars .point"}
MARKS |= dict.fromkeys(("registers", "progress"), ".points .point")
HOSTILE = '</script><img src=x onerror="alert(1)"><a href="//x">{{ 7*7 }}</a>'


@pytest.fixture
def opened(tmp_path):
    """Opens a database's report. Whatever the page logs, asks for or pops up fails the test."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    events, out = [], tmp_path / "report.html"
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=FLAGS).new_page(offline=True)
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, events.append)
        page.on("request", lambda request: request.url.startswith((out.as_uri(), "data:")) or events.append(request))

        def open_report(database):
            assert tune("report", "--out", out, "--db", database).returncode == 0
            page.goto(out.as_uri())
            page.wait_for_selector("#funnel .bars .point, #range-0 .points .point", state="attached")
            return page

        yield open_report
    assert events == []


def test_every_chart_is_drawn_and_the_table_sorts(opened):
    page, winners = opened(ROOT / "tuning.db"), tune_json("db", "sql", "SELECT * FROM results", "--shipped")
    counts = {chart: page.locator(f"#{chart} {mark}").count() for chart, mark in MARKS.items()}
    assert min(counts.values()) > 0
    assert counts["speedups-0"] == counts["roofline-0"] == len(winners)
    roofs = page.locator("#roofline-0 .legendtext").all_text_contents()
    assert roofs == ["bf16 2:4, e4m3, int8", "bf16, fp16", "tf32", "fp32"]
    before = page.inner_text("#funnel")
    page.select_option("#problem", index=len(winners) - 1)
    assert page.inner_text("#funnel") != before
    listed = tune_json("db", "list", "--shipped")
    for pick in (min, max):
        page.get_by_role("button", name="Ours, us").click()
        assert page.locator("tbody td").nth(3).inner_text() == f"{pick(row['time_us'] for row in listed):.2f}"


def test_a_range_is_drawn_against_m_with_a_row_for_each_interval(opened, database):
    tuned, _ = tune_range(1, 300, into=database)
    page = opened(database)
    assert page.locator("#range-0 .scatterlayer .trace").count() == 1 + len(tuned.intervals)
    assert page.locator("tbody td:nth-child(2)").all_text_contents() == [result.label for result in tuned.intervals]


def test_text_from_the_database_stays_text(opened, database):
    store_result(database, gpu=replace(GPU, name=HOSTILE))
    sql(database, "UPDATE runs SET pruned = json_object(?, 5)", HOSTILE)
    for table in ("trials", "kernels"):
        sql(database, f"UPDATE {table} SET family = ?", HOSTILE)
    page = opened(database)
    assert all(HOSTILE in page.text_content(place) for place in ("h2", "tbody", "#funnel", "#registers", "#tiles"))
    assert page.locator("img, a[*|href='//x']").count() == 0


def test_with_nothing_to_report_or_nowhere_to_put_it_nothing_is_lost(database, tmp_path):
    database.touch()
    done = tune("report", "--db", database, cwd=tmp_path)
    assert (done.returncode, "tune gemm" in done.stderr) == (1, True)
    store_result(database)
    before = database.read_bytes()
    for out in (database, tmp_path, tmp_path / "absent/report.html"):
        assert tune("report", "--out", out, "--db", database).returncode == 2
    assert (database.read_bytes(), list(tmp_path.iterdir())) == (before, [database])
