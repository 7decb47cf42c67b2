"""How rank 0 and another rank learn, through the store, that both are there now.

Keys outlive a torchrun restart, so each side goes by a random token. Nothing here blocks: both sides poll.
"""

import secrets
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch.distributed as dist

from distlog.transport.exits import process_address


class Caller(NamedTuple):
    rank: int
    token: str
    address: str | None
    process: str


class Desk:
    """Rank 0's side."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._token = secrets.token_hex(8)
        self._seen = 0
        store.set(f"{self._token}/callers", "-")
        store.set("desk", self._token)

    def new_callers(self) -> list[Caller]:
        lines = self._store.get(f"{self._token}/callers").decode().split("\n")[1 + self._seen :]
        self._seen += len(lines)
        fields = (line.split(" ") for line in lines)
        return [
            Caller(int(rank), token, address or None, process) for rank, token, address, process in fields
        ]


def admit(store: dist.Store, token: str, greeting: bytes) -> None:
    store.set(f"{token}/admitted", greeting)  # type: ignore[arg-type]


def call(
    store: dist.Store, rank: int, address: str | None, stop: threading.Event
) -> tuple[str, bytes] | None:
    """The other side: wait to be admitted. Returns the link's token and rank 0's greeting."""
    token, desk = secrets.token_hex(8), None
    for _ in polling(stop):
        if store.check([f"{token}/admitted"]):
            return token, store.get(f"{token}/admitted")
        # The desk that was found first may be an earlier attempt's.
        if store.check(["desk"]) and (latest := store.get("desk").decode()) != desk:
            desk = latest
            store.append(f"{desk}/callers", f"\n{rank} {token} {address or ''} {process_address()}")  # type: ignore[attr-defined]
    return None


def polling(stop: threading.Event) -> Iterator[None]:
    """Yield until stopped: often at first, and twice a second in the end."""
    pause = 0.005
    while not stop.is_set():
        yield
        stop.wait(pause)
        pause = min(pause * 1.1, 0.5)
