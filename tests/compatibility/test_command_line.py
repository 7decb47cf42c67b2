"""Everything that command_line.yaml lists still holds. Additions do not fail a test."""

import csv
import io
import json
import re
from enum import Enum
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

import distlog
from distlog.cli.main import app
from distlog.report import comparison
from distlog.schema import findings
from distlog.sinks import Start, WebhookSink
from tests.compatibility.released import HERE, command, missing
from tests.processes import ROOT
from tests.report.live.server import request, serving
from tests.sinks.endpoint import endpoint

PINNED = yaml.safe_load((HERE / "command_line.yaml").read_text(encoding="utf-8"))
# Between them, these two folders give a value to every optional field.
RUN, RESTARTED = (ROOT / "tests/record/samples" / f"version-2-complete{end}" for end in ("", "-2"))
TYPES = {"number": {int, float}, "integer": {int}, "string": {str}, "boolean": {bool}}


def broken_fields(values, form, path=""):
    """Return the paths at which `values` have nothing but null, or have another type than `form` gives."""
    values = [value for value in values if value is not None]
    expected = TYPES[form] if isinstance(form, str) else {type(form)}
    if not values or not {*map(type, values)} <= expected:
        return [path]
    if isinstance(form, list):
        return broken_fields([item for value in values for item in value], form[0], path)
    return [
        broken
        for name in (form if isinstance(form, dict) else ())
        for broken in broken_fields([value.get(name) for value in values], form[name], f"{path}/{name}")
    ]


def test_the_check_finds_missing_and_changed_fields_and_allows_new_ones():
    form = {"rows": [{"a": "number", "b": "integer", "c": "string"}], "d": {}}
    value = {"rows": [{"a": 1, "b": 0.5, "new": 1}, {"a": None, "b": 1}], "d": []}
    assert broken_fields([value], form) == ["/rows/b", "/rows/c", "/d"]


@pytest.mark.parametrize("name", PINNED["arguments"])
def test_arguments_and_defaults(name):
    parameters = typer.main.get_command(app).commands[name].params
    arguments = {one.metavar: one for one in parameters if one.param_type_name == "argument"}
    assert list(arguments)[: len(PINNED["arguments"][name])] == PINNED["arguments"][name]
    by_name = {flag: one for one in parameters for flag in one.opts} | arguments
    for flag, default in PINNED["defaults"][name].items():
        now = by_name[flag].default
        assert (now.value if isinstance(now, Enum) else str(now) if isinstance(now, Path) else now) == default
    assert missing([one.metavar for one in parameters if one.required], PINNED["arguments"][name]) == []


@pytest.mark.parametrize("flag", PINNED["choices"])
def test_choices(flag, capsys):
    """The error for a value that is not a choice lists the choices."""
    command(*flag.split(), "unknown", status=2)
    assert missing(PINNED["choices"][flag], re.findall(r"[a-z]{3,}", capsys.readouterr().err)) == []


def test_the_json_of_analyze():
    result = json.loads(command("analyze", RUN, "--json"))
    assert broken_fields([result], PINNED["json"]["analyze"]) == []


def test_the_json_of_compare():
    result = json.loads(command("compare", RUN, RESTARTED, "--json", "--x", "tokens"))
    assert broken_fields([result], PINNED["json"]["compare"]) == []


@pytest.mark.parametrize("what", ["metrics", "timings"])
def test_the_columns_of_export(what):
    form = PINNED["json"][what]
    rows = [*map(json.loads, command("export", RESTARTED, what, "--format", "jsonl").splitlines())]
    rows += map(json.loads, command("export", RUN, what, "--format", "jsonl").splitlines())
    assert broken_fields([rows], form) == []
    assert missing(form[0], next(csv.reader(io.StringIO(command("export", RUN, what))))) == []


def test_the_strings_that_a_field_may_have():
    """No one run has them all, so this reads the types, to which mypy holds the code."""
    declared = {
        "speed.verdict": get_type_hints(comparison.Speed)["verdict"],
        "speed.unit": get_type_hints(comparison.Speed)["unit"],
        "change": comparison.Change,
        "findings.status": get_type_hints(comparison.FindingChange)["status"],
        "config.section": get_type_hints(comparison.SettingChange)["section"],
        "side": findings.Side,
        "spike.scope": findings.SpikeScope,
        "hang.reason": findings.HangReason,
        "lost_rank.cause": get_type_hints(findings.LostRankEvidence)["cause"],
    }
    for name, values in PINNED["values"].items():
        assert missing(values, get_args(declared[name])) == [], name


def test_kinds_and_evidence_of_findings():
    """As above, from the types."""
    for kind, keys in PINNED["evidence"].items():
        assert missing(keys, get_type_hints(findings.KINDS[kind].evidence)) == [], kind
    assert missing(PINNED["hang_operations"], get_type_hints(findings.OperationGroup)) == []


def test_prometheus_metrics():
    """A new label would split a user's series, so the labels must be exactly these."""
    with serving(RUN) as port:
        families = list(text_string_to_metric_families(request(port, "/metrics")[1]))
    samples = [
        (one.name.removeprefix("distlog_"), one.labels) for family in families for one in family.samples
    ]
    labels = {name: sorted(labels) for name, labels in samples if name in PINNED["prometheus"]}
    assert labels == {name: sorted([*others, "run"]) for name, others in PINNED["prometheus"].items()}
    for metric, states in PINNED["prometheus_states"].items():
        assert missing(states, [labels["state"] for name, labels in samples if name == metric]) == []


def test_the_json_of_a_webhook(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with endpoint() as server:
        sink = WebhookSink(server.url)
        sink.write([Start(1.0, "runs/tiny", 8), distlog.read(RUN).findings[-1]])
        sink.close()
        for event in "finding", "failed":
            assert broken_fields([server.wait_for(event)], PINNED["webhook"]) == []
