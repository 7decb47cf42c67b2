"""The sample with everything in format version 2 is read whole. write_complete_sample.py describes it."""

from pathlib import Path

import pytest
from msgspec import Struct, inspect, structs

import distlog
from distlog.collector.account import goodput_of
from distlog.record.chunk import JournalEntry, PerRankBlock, SealedChunk
from distlog.record.history import History
from distlog.record.media import StoredPart
from distlog.schema.entries import End, Pipeline, Start
from distlog.schema.values import Histogram
from distlog.utils import codec
from tests.compatibility.test_interface import frames_in
from tests.processes import ROOT
from tests.runs import points

SAMPLES = Path(__file__).parent / "samples"
KILLED, RESTARTED = SAMPLES / "version-2-complete", SAMPLES / "version-2-complete-2"
ENTRY_TYPES = {
    ".bin": Start | SealedChunk | End,
    ".journal": JournalEntry,
    ".media-index": StoredPart,
    **dict.fromkeys([".full", ".excerpt", ".summary"], PerRankBlock),
}


def stored_entries(folder):
    """Yield each entry below `folder` as it is stored, and as this release decodes it."""
    for path in folder.glob("**/record/*"):
        if path.suffix in ENTRY_TYPES:
            decode = codec.decoder(ENTRY_TYPES[path.suffix])
            for entry in (entry for frame in frames_in(path) for entry in frame if entry["type"] != "owner"):
                yield entry, decode(codec.encode(entry))


def stored_structs():
    """Return every struct that an entry is or may contain."""
    found, pending = {}, [*inspect.multi_type_info(list(ENTRY_TYPES.values()))]
    while pending:
        match pending.pop():
            case inspect.StructType() as one if one.cls not in found:
                found[one.cls] = one
                pending += [field.type for field in one.fields]
            case inspect.UnionType(types=types):
                pending += types
            case inspect.CollectionType(item_type=inner) | inspect.DictType(value_type=inner):
                pending.append(inner)
    return [one for one in found.values() if not one.array_like]


def filled_fields(value):
    if isinstance(value, Struct):
        for name, item in structs.asdict(value).items():
            yield from [(type(value), name)] * bool(item)
            yield from filled_fields(item)
    elif isinstance(value, list):
        for item in value:
            yield from filled_fields(item)


def is_kept(stored, decoded):
    if isinstance(stored, dict):
        return all(name in decoded and is_kept(item, decoded[name]) for name, item in stored.items())
    if isinstance(stored, list):
        return all(is_kept(*pair) for pair in zip(stored, decoded, strict=True))
    return stored == decoded


def test_the_sample_has_every_kind_of_file():
    assert {path.suffix for path in KILLED.glob("record/*")} == {*ENTRY_TYPES, ".values", ".media"}


def test_every_stored_field_has_a_value_in_some_sample():
    """If this fails for a new field or entry, add it to write_complete_sample.py and write a new sample."""
    filled = {field for _, entry in stored_entries(SAMPLES) for field in filled_fields(entry)}
    fields = {(one.cls, field.name) for one in stored_structs() for field in one.fields}
    unused = {f"{cls.__name__}.{name}" for cls, name in fields - filled}
    assert unused == {"MediaPart.content"}  # it is in the media file


def test_no_stored_field_is_skipped():
    """Readers skip unknown fields, so nothing else would notice a field that was renamed or removed."""
    for stored, decoded in (*stored_entries(KILLED), *stored_entries(RESTARTED)):
        assert is_kept(stored, codec.decoder(object)(codec.encode(decoded))), stored["type"]


def test_the_manual_names_every_entry_and_field():
    manual = "".join((ROOT / "docs" / page).read_text() for page in ("run-folder.md", "interface.md"))
    names = {field.encode_name for one in stored_structs() for field in one.fields}
    names |= {one.tag for one in stored_structs() if one.tag}
    assert sorted(name for name in names if f"`{name}`" not in manual) == []


def test_values():
    found, steps = points(KILLED), [0, 1, 2, 3, 4, 5, 7, 9, 10, 11]
    assert found["loss"] == [(step, {7: 10, 9: 12, 11: 14}.get(step, step + 3.5)) for step in steps]
    assert found["flops"] == [(step, {7: 16, 9: 16, 11: 7}.get(step, 8) * (10**21 + 1)) for step in steps]
    for key, value in {"grad_norm": 4, "min": 0.5, "max": 7.5, "last": 0.5}.items():
        assert found[key][:-1] == [(step, value) for step in steps[:-1]]
    assert (found["val/loss"], found["throughput/tokens_per_s"]) == ([(10, 2.5)], [(5, 1280)])
    loss = distlog.read(KILLED).scalar("loss", x="tokens")
    assert [(point.x, point.missing_ranks) for point in loss[-2:]] == [(1408, ()), (1520, (7,))]
    history = History(KILLED)
    assert (history.curve("loss").low[0], history.curve("loss").high[0]) == (0, 7)
    assert history.histograms == {"weights": [(n, Histogram({1065: 8}, 1, 1, 8, 8, 8)) for n in (1, 5, 9)]}
    assert [value for _, value in points(RESTARTED)["loss"]] == [3.5, 4.5, 105.5, 106.5, 107.5, 108.5]


def test_times_gauges_and_samples():
    run, overview = distlog.read(KILLED), History(KILLED).overview(12)
    timings = run.timings
    assert timings.steps == (1, 4, 5, 7, 9, 10, 11)
    assert timings.phase("data")[:-1].tolist() == [[0.01] * 5 + [0.015, 0.01, 0.01]] * 6
    assert timings.seconds[0, 5].tolist() == [0.015, 0.03, 0.04, 0.004, 0.005, 0.005, 0.001]
    assert timings.host_seconds[0, 5].tolist() == [0.015, 0.01, 0.04, 0.004, 0.005, 0.025, 0.001]
    assert (overview.first[:3].tolist(), overview.last[:3].tolist()) == ([0, 2, 4], [1, 3, 4])
    assert overview.mean[1, 5].tolist() == pytest.approx(timings.seconds[0, 5].tolist())
    assert overview.host.mean[1, 5].tolist() == pytest.approx(timings.host_seconds[0, 5].tolist())
    assert [timings.gauges[name][-1, 0] for name in ("tokens", "lead", "wait/dp")] == [16, 0.25, 0.004]
    assert [sample.values["cpu_percent"] for sample in run.samples if sample.rank == 5] == [25, 55, 75]


def test_notes():
    run, history = distlog.read(KILLED), History(KILLED)
    assert run.config == {"lr": 0.05, "model.name": "tiny"}
    spike, hang = run.findings  # the hang was only suspected when the job was killed
    assert (spike.kind, spike.ranks, spike.step, spike.evidence["scope"]) == ("spike", (5,), 1, "ranks")
    assert (hang.kind, hang.ranks, hang.phase, hang.step) == ("hang", (7,), "data", 11)
    assert [(line.text, line.ranks) for line in history.lines] == [("héllo", (1, 2))]
    assert [warning.text for warning in history.internal_warnings] == ["a sink failed"]
    info = history.info[5]
    assert (info.host, info.device, info.stage, info.groups) == (
        "node-1",
        "cuda:1",
        "1",
        {"dp": ((4, 8, 1),)},
    )
    assert info.pipeline == Pipeline((1, 5), 4, "Schedule1F1B")
    assert History(RESTARTED).last_heartbeat.interrupted


def test_media():
    run = distlog.read(KILLED)
    assert run.media_names == {"completion": "text", "rows": "table", "samples": "image", "speech": "audio"}
    (image,), (clip,), (text,), (table,) = map(run.media, ("samples", "speech", "completion", "rows"))
    assert (image.step, image.size, image.ranks) == (1, (3, 2), tuple(range(8)))
    assert (clip.rate, clip.ranks, text.step, text.text) == (8000, (0, 4), 9, "héllo")
    assert (table.columns, table.rows, table.ranks) == (["rank", "call"], [[0, 0], [0, 1], [3, 0]], (0, 3))
    assert [item.text for item in distlog.read(RESTARTED).media("completion")] == ["kept"]


@pytest.mark.parametrize("folder", [KILLED, RESTARTED])
def test_each_linked_folder_gives_the_whole_job(folder):
    goodput = goodput_of(History(folder))
    assert (goodput.attempts, goodput.missing_attempts, goodput.redone_steps) == (3, 0, 11 + 2)
    assert goodput.wall_seconds == pytest.approx(28.4)
    lost = [goodput.lost_seconds[cause] for cause in ("checkpoint", "hang", "downtime", "other")]
    assert lost == pytest.approx([0.5, 2.5, 13.4, 6], abs=0.01)
