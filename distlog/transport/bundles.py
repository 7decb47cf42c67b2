"""What goes up and down a link, and how a leader makes one message of many."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct, structs

from distlog.record import codec
from distlog.record.entries import Step, merge_steps
from distlog.record.messages import Report


class Parcel(Struct, frozen=True, array_like=True, gc=False):
    """Some reports of one rank. It sends the same parcel until rank 0 has it, under the same number."""

    rank: int
    number: int
    reports: list[bytes]
    emptied: bool = False  # its steps have moved to its bundle


class Bundle(Struct, frozen=True, omit_defaults=True):
    parcels: list[Parcel] = []
    steps: list[Step] = []
    asking: dict[int, int] = {}  # by rank, the id of the query whose answer it waits for
    gone: list[int] = []  # ranks that have hung up or exited


class Receipt(Struct, frozen=True, omit_defaults=True):
    """Rank 0's reply to a bundle."""

    refused: list[int] = []  # the ranks that must send their parcel again
    answers: list[tuple[bytes, list[int]]] = []  # each with the ranks that it is for
    active: bool = False  # some rank is still getting somewhere
    ended: bool = False  # rank 0 is gone, and has taken nothing

    def narrowed_to(self, bundle: Bundle) -> "Receipt":
        answers = ((answer, [r for r in ranks if r in bundle.asking]) for answer, ranks in self.answers)
        return structs.replace(self, answers=[(answer, ranks) for answer, ranks in answers if ranks])


decode_bundle = codec.decoder(Bundle)
decode_receipt = codec.decoder(Receipt)
decode_report = codec.decoder(Report)


def join(bundles: list[Bundle]) -> Bundle:
    """One bundle, with each step's values added up over the ranks."""
    if len(bundles) == 1:
        return bundles[0]
    steps = [step for bundle in bundles for step in bundle.steps]
    parcels = [_emptied(parcel, steps) for bundle in bundles for parcel in bundle.parcels]
    asking = {rank: query for bundle in bundles for rank, query in bundle.asking.items()}
    return Bundle(parcels, _merged(steps), asking, [rank for bundle in bundles for rank in bundle.gone])


def _emptied(parcel: Parcel, steps: list[Step]) -> Parcel:
    if parcel.emptied:
        return parcel
    try:
        reports = [decode_report(report) for report in parcel.reports]
        for report in reports:
            report.check(parcel.rank)
    except ValueError:  # rank 0 says what is wrong with it
        return parcel
    for report in reports:
        steps += report.steps
        report.steps = []
    return Parcel(parcel.rank, parcel.number, [codec.encode(report) for report in reports], emptied=True)


def _merged(steps: Iterable[Step]) -> list[Step]:
    by_step = defaultdict(list)
    for step in steps:
        by_step[step.step].append(step)
    return [step for parts in by_step.values() for step in ([merge_steps(parts)] if _agree(parts) else parts)]


def _agree(parts: list[Step]) -> bool:
    """Whether each key is logged in one way. If not, rank 0 has to keep them apart."""
    kinds: set[tuple[str, str]] = {
        (name, total.reduce) for part in parts for name, total in part.totals.items()
    }
    kinds.update((name, "histogram") for part in parts for name in part.histograms)
    return len(kinds) == len(dict(kinds))
