import base64
import csv
import io
import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import tomli_w

from flwr_split import ConfigError
from flwr_split.audit import Finding
from flwr_split.audit.findings import Estimate
from flwr_split.cli import main
from flwr_split.report import load, write_report, writing
from flwr_split.report.canvas import label, render, styled
from flwr_split.report.curves import draw_curves
from flwr_split.report.quantities import Spread, shown
from flwr_split.report.results import run_folder, slug
from flwr_split.report.summary import rounds_csv, summary_csv, target_table

MARKUP = '_<script>x</script>"><img src=//a> $\\nope$ {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr(writing, "render", lambda figure: {"png": b""})


def write_run(path, scores, metric="accuracy", settings=None, **more):
    path.mkdir(parents=True)
    (path / "config.toml").write_text(tomli_w.dumps({"num-server-rounds": 3, **(settings or {})}))
    rows = [
        {"round": n, metric: score, "bytes_up": 700, "bytes_down": 300, "simulated_seconds": 2 * n}
        for n, score in enumerate(scores, 1)
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row | more) + "\n" for row in rows))
    return path


def write_comparison(path, name, *seeds):
    for seed, scores in enumerate(seeds):
        write_run(run_folder(path, name, seed), scores)
    variants = [{"name": name, "family": name, "settings": {"num-server-rounds": 3}}]
    about = {"format": 1, "seeds": list(range(len(seeds))), "target": 0.8, "variants": variants}
    (path / "comparison.json").write_text(json.dumps(about))
    return load(path)


def test_a_comparison_names_the_cuts_that_the_planner_took(tmp_path):
    for seed, cut in enumerate(["pool", "conv2", "pool"]):
        write_run(run_folder(tmp_path, "a", seed), [0.5], settings={"cut": cut})
    variants = [{"name": "a", "family": "a", "settings": {"cut": "auto"}}]
    about = {"format": 1, "seeds": [0, 1, 2], "variants": variants}
    (tmp_path / "comparison.json").write_text(json.dumps(about))
    assert load(tmp_path)["a"].settings["cut"] == "auto (conv2, pool)"


def test_a_label_breaks_between_settings():
    assert label("gsfl groups=1 codec=none learning-rate=0.1").endswith("\nlearning-rate=0.1")


def test_means_and_costs_to_the_target_match_a_case_by_hand(tmp_path):
    results = write_comparison(
        tmp_path, "=1+1", [0.8, 0.7, 0.9], [0.5, 0.6, 0.8], [0.2, 0.5, 0.7], [0.1]
    )
    assert not results.finished
    assert results["=1+1"].final("accuracy") == pytest.approx((0.8, 0.1))
    assert target_table(results)[1] == [
        *("=1+1", "2 of 4", "2.0 ± 1.4", "2.0 ± 1.4 kB", "4.0 ± 2.8 s")
    ]
    (summary,) = csv.DictReader(io.StringIO(summary_csv(results)))
    assert (summary["finished"], summary["bytes_to_target_mean"]) == ("3", "2000.0")
    rounds = list(csv.DictReader(io.StringIO(rounds_csv(results))))
    assert [row["bytes"] for row in rounds] == ["1000", "2000", "3000"] * 3 + ["1000"]
    assert {row["variant"] for row in [summary, *rounds]} == {"'=1+1"}
    with styled():
        line = draw_curves(results, "accuracy", "bytes").axes[0].lines[0]
    assert line.get_xydata().ravel() == pytest.approx([1, 0.5, 2, 0.6, 3, 0.8])


def test_an_error_is_reached_from_above(tmp_path):
    results = load(write_run(tmp_path / "run", [0.9, 0.4, 0.5], "rmsle"), target=0.5)
    assert (results.metric, target_table(results)[1][2]) == ("rmsle", "2")
    with pytest.raises(ConfigError, match="has auc: use rmsle"):
        load(results.path, "auc")


def test_numbers_get_units_that_suit_them():
    assert shown("bytes", Spread(1.25e9, 3e7)) == "1.25 ± 0.03 GB"
    assert shown("rmsle", Spread(0.009504, 0.00589)) == "0.0095 ± 0.0059"
    assert shown("bytes", 992.0000000001) == "992 B"
    times = [shown("simulated_seconds", s) for s in (0, 0.004, 90, 600, 36_000)]
    assert times == ["0.00 s", "4.00 ms", "90.0 s", "10.0 min", "10.0 h"]


def test_names_become_distinct_plain_folders():
    names = ["gsfl", "GSFL", "..", ".", "/etc", "a\\b", "a b", "a-b", "病院", "x" * 300]
    folders = list(map(slug, names))
    assert len({folder.lower() for folder in folders}) == len(names)
    assert all(len(f) < 70 and f.replace("-", "").replace("_", "").isalnum() for f in folders)


def test_a_name_is_drawn_as_it_was_written(tmp_path):
    results = write_comparison(tmp_path, "_$\\nope$", [0.5])
    with styled():
        figure = draw_curves(results, "accuracy", "round")
        assert render(figure)["png"].startswith(b"\x89PNG")
    assert figure.legends[0].get_texts()[0].get_text() == "_$\\nope$"


def test_users_text_stays_text_and_records_need_a_flag(tmp_path, undrawn):
    settings = {"dataset": f"data {MARKUP}", "dp-epsilon": 3.0, "dp-delta": 1e-5}
    lost = [{"client": n, "in": "train", "reason": f"reason {MARKUP}"} for n in (1, 2, 3, 7)]
    run = write_run(tmp_path / "run", [0.5, 0.6], settings=settings, lost=lost, epsilon=2.5)
    classes = {f"class {MARKUP}": {"f1": {"value": 0.5, "low": 0.25, "high": 0.75}}}
    (run / "evaluation.json").write_text(json.dumps({"all": {"samples": 9, "classes": classes}}))
    measures = {"reconstruction": Finding({"r2": Estimate(0.9, 0.8, 0.95, 0)}, 9).as_dict()}
    audit = {"format": 1, "dataset": "d", "measures": measures, "notes": [f"note {MARKUP}"]}
    (run / "audit.json").write_text(json.dumps(audit))
    (run / "audit.png").write_bytes(b"a patient")
    picture = "data:image/png;base64," + base64.b64encode(b"a patient").decode()

    assert main(["report", str(run)]) == 0
    page = Page(run / "report.html")
    assert "script" not in page.tags
    assert {f"{what} {MARKUP}" for what in ("data", "reason", "class", "note")} <= set(page.texts)
    assert {"1 to 3, 7", "1, 2", "0.500 [0.250, 0.750]", "2.50", "FLAGGED"} <= set(page.texts)
    assert "This run has done 2 of its 3 rounds." in page.texts
    assert any("network=wifi" in text for text in page.texts)
    assert all(
        link.startswith(("#", "data:", "figures/", "summary", "rounds")) for link in page.links
    )
    assert picture not in page.links

    assert main(["report", str(run), "--with-records"]) == 0
    assert picture in Page(run / "report.html").links
    assert (run / "report.html").stat().st_mode & 0o077 == 0


def test_a_run_in_the_middle_of_its_first_round_has_a_report(tmp_path):
    run = write_run(tmp_path / "run", [])
    (run / "metrics.jsonl").write_text('{"round": 1, "accu')
    page = Page(write_report(load(run), tmp_path / "elsewhere"))
    assert "This run has done 0 of its 3 rounds." in page.texts


def test_other_folders_are_refused(tmp_path):
    with pytest.raises(ConfigError, match="holds no run and no comparison"):
        load(tmp_path)
    (tmp_path / "comparison.json").write_text("[1")
    with pytest.raises(ConfigError, match="cannot be read"):
        load(tmp_path)


def test_the_command_line_starts_without_heavy_libraries():
    heavy = "{'torch', 'numpy', 'matplotlib', 'jinja2'}"
    code = f"import sys, flwr_split.cli; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
