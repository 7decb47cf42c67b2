"""How two ranks learn, through the store, that both are there now.

Keys outlive a torchrun restart, so each side goes by a random token. Nothing here blocks: both sides poll.
"""

import itertools
import secrets
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from distlog.transport.exits import process_address

_WITHDRAWN = b"withdrawn"
_POLLS_PER_SECOND = 20_000  # of all ranks together, since training needs the store too


class Caller(NamedTuple):
    rank: int
    token: str
    address: str | None
    process: str


class Desk:
    """The side that is called."""

    def __init__(self, store: Any, rank: int) -> None:
        self._store = store
        self._token = secrets.token_hex(8)
        self._seen = 0
        store.set(f"{self._token}/callers", "-")
        store.set(f"desk/{rank}", self._token)

    def new_callers(self) -> list[Caller]:
        # A count is cheap to fetch for as long as the job runs, and the list is not.
        if self._store.add(f"{self._token}/count", 0) <= self._seen:
            return []
        lines = self._store.get(f"{self._token}/callers").decode().split("\n")[1 + self._seen :]
        self._seen += len(lines)
        fields = (line.split(" ") for line in lines)
        return [
            Caller(int(rank), token, address or None, process) for rank, token, address, process in fields
        ]


def admit(store: Any, token: str, greeting: bytes) -> bool:
    """False if the caller has given up."""
    return bool(store.compare_set(f"{token}/admitted", "", greeting) != _WITHDRAWN)


def call(
    store: Any, to: int, rank: int, address: str | None, polls: Iterator[None]
) -> tuple[str, bytes] | None:
    """Ask to be admitted, until `polls` ends. Returns the link's token and the greeting."""
    token, desk = secrets.token_hex(8), None
    for poll, _ in enumerate(itertools.chain([None], polls)):
        if desk and store.check([f"{token}/admitted"]):
            break
        # The desk that was found first may be an earlier attempt's.
        looks = (desk is None or poll % 4 == 0) and store.check([f"desk/{to}"])
        if looks and (latest := store.get(f"desk/{to}").decode()) != desk:
            desk = latest
            store.append(f"{desk}/callers", f"\n{rank} {token} {address or ''} {process_address()}")
            store.add(f"{desk}/count", 1)
    # Whichever side comes first decides, so that neither is left waiting to connect.
    greeting = store.compare_set(f"{token}/admitted", "", _WITHDRAWN) if desk else _WITHDRAWN
    return None if greeting == _WITHDRAWN else (token, greeting)


def polling(stop: threading.Event, ranks: int, wanted: Callable[[], bool]) -> Iterator[None]:
    """Yield until stopped or no longer wanted: often at first, and twice a second in the end."""
    pause = max(0.005, ranks / _POLLS_PER_SECOND)
    while not stop.is_set() and wanted():
        yield
        stop.wait(pause := min(pause * 1.1, 0.5))
