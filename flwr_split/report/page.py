"""Puts a report's sections together as one HTML page that needs no other file."""

import base64
import itertools
from collections.abc import Callable, Iterable, Iterator
from importlib.resources import files

from flwr_split.errors import require
from flwr_split.report import costs, exposure, training
from flwr_split.report.blocks import Block, Chart, Facts, Fold, Picture, Table
from flwr_split.report.results import Results

Sections = dict[str, list[Block]]


def sections_of(results: Results, with_records: bool) -> Sections:
    """Return the sections that have something to say, by their titles."""
    sections = {
        "Results": training.outcome(results),
        "Curves": training.curves(results),
        "Traffic": costs.traffic(results),
        "Timeline": costs.timelines(results),
        "Scores in detail": training.details(results),
        "Lost clients": costs.lost_clients(results),
        "Privacy": exposure.privacy(results),
        "Audits": exposure.audits(results, with_records),
        "Settings": _settings(results),
    }
    return {title: found for title, blocks in sections.items() if (found := list(blocks))}


def shows_records(blocks: Iterable[Block]) -> bool:
    """Whether an audit's picture is among some blocks."""
    return any(
        shows_records(block.blocks) if isinstance(block, Fold) else isinstance(block, Picture)
        for block in blocks
    )


def as_html(results: Results, sections: Sections, save: Callable[[Chart], bytes]) -> str:
    """Return the page. `save` writes a chart's files, and returns its PNG."""
    jinja = require("jinja2", "plots")
    environment = jinja.Environment(
        autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "saved": save,
        "base64": lambda content: base64.b64encode(content).decode(),
        "by_kind": lambda blocks: itertools.groupby(blocks, lambda block: type(block).__name__),
    }
    template = files("flwr_split.report").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        title=results.title,
        subtitle=_subtitle(results),
        sections=sections,
        has_records=any(map(shows_records, sections.values())),
    )


def _subtitle(results: Results) -> list[str]:
    first, varied = results.variants[0], results.varied()
    forms = {
        "strategy": "{}",
        "model": "model {}",
        "dataset": "data {}",
        "nodes": "{} nodes",
        "partition": "partition {}",
        "network": "network {}",
    }
    common = {key: first.settings.get(key) for key in forms if key not in varied}
    forms |= {"nodes": "1 node"} if common.get("nodes") == 1 else {}
    parts = [forms[key].format(value) for key, value in common.items() if value]
    seeds = ", ".join(str(run.seed) for run in first.runs)
    variants = [f"{len(results.variants)} variants"] * (len(results.variants) > 1)
    return [*variants, *parts, f"seed{'s' * (len(first.runs) > 1)} {seeds}"]


def _settings(results: Results) -> Iterator[Block]:
    first, varied = results.variants[0], results.varied()
    if varied:
        rows = [[v.name, *(str(v.settings.get(k, "")) for k in varied)] for v in results.variants]
        yield Table([["Variant", *varied], *rows], "What differs", words=len(varied) + 1)
    common = {k: str(v) for k, v in first.settings.items() if k not in varied and v != ""}
    about = next((found for run in first.runs if (found := run.json("run.json"))), {})
    common |= {f"{name} version": version for name, version in about.get("versions", {}).items()}
    yield Fold("What all runs share", [Facts(common)], True) if varied else Facts(common)
