"""Puts the page together."""

import base64
import gzip
import hashlib
from importlib import resources

import jinja2
import msgspec
from markupsafe import Markup
from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

from distlog.record.history import History
from distlog.record.text import name_ranks, one_line
from distlog.report.analysis import analysis_of_run
from distlog.report.html import curves, facts, phases, system
from distlog.report.html.verdict import verdict_of
from distlog.version import VERSION

FILE_NAME = "report.html"
_SCRIPTS = ("words.js", "charts.js", "timeline.js", "ranks.js", "curves.js", "system.js", "main.js")
_MAX_LINES = 200


def page(history: History) -> bytes:
    stopped = facts.has_stopped(history)  # first, since the rest takes time
    analysis = analysis_of_run(history)
    verdict = verdict_of(history, analysis, stopped)
    overview = phases.overview_for(history)
    metrics, histograms = curves.metrics(history), curves.histograms(history)
    samples = system.plots(history.readings, verdict.blamed)
    timeline = phases.timeline(overview, history.info)
    data = {
        "timeline": timeline,
        "marks": verdict.marks(history),
        "blamed": verdict.blamed,
        "plots": [*metrics, *histograms],
        "samples": samples,
    }
    scripts = get_plotlyjs(), "\n".join(map(_asset, _SCRIPTS))
    text = _template().render(
        name=history.folder.resolve().name,
        version=VERSION,
        history=history,
        state=facts.state(history, stopped),
        figures=facts.figures(history, overview, analysis),
        tables=facts.tables(history),
        verdict=verdict,
        timeline=timeline,
        metrics=metrics,
        histograms=histograms,
        samples=samples,
        max_lines=_MAX_LINES,
        style=Markup(_asset("report.css")),
        scripts=[(Markup(script), _base64(hashlib.sha256(script.encode()).digest())) for script in scripts],
        # Besides being small, base64 leaves users' text no way out of its element.
        data=_base64(gzip.compress(msgspec.json.encode(data), compresslevel=4, mtime=0)),
    )
    return text.encode()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: one_line(value) if type(value) is str else value,
    )
    environment.filters |= {"ranks": name_ranks, "time": facts.time_of, "count": "{:,}".format}
    return environment.from_string(_asset("report.html.j2"))


def _asset(name: str) -> str:
    return (resources.files("distlog.report.html") / "assets" / name).read_text(encoding="utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
