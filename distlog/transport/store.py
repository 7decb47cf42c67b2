"""Finds the job's own key-value store, where ranks meet before they are linked."""

import os
import socket
import threading
from datetime import timedelta

import torch.distributed as dist

from distlog import torch_internals
from distlog.transport.threads import Deadline

_TIMEOUT = timedelta(seconds=10)
# An end that was admitted may be kept from connecting by a long call that holds the GIL.
_MEETING_SECONDS = 120.0


class StoreFinder:
    """Create it in `init`, so that it holds the store even if the process group is destroyed soon after."""

    def __init__(self, run_name: str) -> None:
        self._prefix = f"distlog/{run_name}"
        port = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
        self._master = (os.environ["MASTER_ADDR"], int(port)) if port and port.isdecimal() else None
        self._store = self._of_process_group()
        self._connection: dist.Store | None = None
        self._connecting = threading.Lock()

    def connect(self, *, may_host: bool = False) -> dist.Store | None:
        """distlog's own connection, on which nobody may block. None if it is too soon.

        There is only one, since the store's server stands still for a DNS lookup of each.
        """
        with self._connecting:
            if (store := self._store) is None:
                # In this order, so that ranks agree even if the process group appears between the looks.
                of_process_group = self._of_process_group()
                store = self._store = (
                    self._at_master(may_host and of_process_group is None) or of_process_group
                )
            if (connection := self._connection) is None and store is not None:
                connection = self._connection = dist.PrefixStore(self._prefix, store.clone())  # type: ignore[attr-defined]
            return connection

    def forget(self) -> None:
        """Let go of the store, which has failed or is no longer needed."""
        self._store = self._connection = None

    def own_address(self) -> str | None:
        """The address by which this host reaches the store's. A host name often resolves to loopback."""
        root = None if (store := self._store) is None else _root(store)
        return address_towards(root.host) if isinstance(root, dist.TCPStore) else None

    def _of_process_group(self) -> dist.Store | None:
        if not dist.is_initialized():
            return None
        store = torch_internals.default_store()
        # Ranks that call `init` before `init_process_group` see this store without torch's prefixes.
        root = _root(store)
        return root if isinstance(root, dist.TCPStore) and self._master == (root.host, root.port) else store

    def _at_master(self, may_host: bool) -> dist.Store | None:
        if self._master is None:
            return None
        try:  # TCPStore would keep retrying, and print each failure
            socket.create_connection(self._master, timeout=1).close()
            is_master = False
        except OSError:
            if not may_host:
                return None
            is_master = True  # a later `init_process_group` can share a multi-tenant server
        return dist.TCPStore(
            *self._master, is_master=is_master, timeout=_TIMEOUT, wait_for_workers=False, multi_tenant=True
        )


class Meeting(dist.Store):
    """The keys by which a link's two ends find each other. Waiting for one blocks no other thread."""

    def __init__(self, store: dist.Store, token: str, stop: threading.Event) -> None:
        super().__init__()
        self._store = dist.PrefixStore(token, store)
        self._stop = stop

    def set(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._store.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        deadline, pause = Deadline(_MEETING_SECONDS), 0.001
        while not self._store.check(keys):
            if self._stop.wait(pause := min(pause * 1.2, 0.1)) or not deadline.left:
                raise RuntimeError("the link's other end has not come")


def address_towards(host: str) -> str | None:
    """The local address on the route to `host`. Connecting a datagram socket sends nothing."""
    try:
        family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError:
        return None


def _root(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
