"""The benchmarks write the form that the manual's figures are made from."""

import json
from datetime import date

import pytest

import qcc
from benchmarks import publish, results
from benchmarks.__main__ import main
from benchmarks.tables import TABLES, Table, with_mean


def test_a_measured_part_replaces_its_figures_and_no_others(here, monkeypatch):
    monkeypatch.setenv("QCC_CACHE_MB", "0")  # so that what `main` sets is undone
    published, file = results.published(), here / "zen3.json"
    file.write_text(published["zen3"].path.read_text())
    main(["--only", "peaks", "--json", str(file)])
    parts = json.loads(file.read_text())
    peaks = parts.pop("peaks")
    assert parts == {name: own for name, own in published["zen3"].parts.items() if name != "peaks"}
    assert peaks["machine"]["target"] == qcc.targets.find("host").name
    assert peaks["versions"]["qcc"] == qcc.__version__
    assert (date.today() - date.fromisoformat(peaks["date"])).days <= 1
    page = "<!-- peaks.core -->\nstale\n<!-- end -->"
    page = publish.filled(page, {"zen3": results.Results(file)})
    assert f"| int8 | {peaks['tables']['core'][0]['int8_gops']:.0f} GOPS |" in page
    assert "stale" not in page


def test_every_published_figure_has_a_column():
    for machine in results.published().values():
        for part, own in machine.parts.items():
            for name, rows in own["tables"].items():
                assert {field for row in rows for field in row} <= TABLES[f"{part}.{name}"].fields


def test_a_cell_shows_what_its_row_has():
    table = Table({"": "{case}", "a": ("{ms} ms, {x:.1f}", "{x:.1f}"), "b": "{unmeasured}"})
    rows = with_mean([{"case": "p", "ms": 3, "x": 2}, {"case": "q", "ms": 4, "x": 8}], "x")
    assert table.markdown(rows).splitlines() == [
        "|  | a |", "| --- | ---: |", "| p | 3 ms, 2.0 |", "| q | 4 ms, 8.0 |",
        "| Geometric mean | 4.0 |",
    ]  # fmt: skip
    with pytest.raises(ValueError, match="no column shows misspelt"):
        table.markdown([{"case": "p", "misspelt": 1}])
