"""Finds the job's own key-value store, where ranks meet before they are linked."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist

from distlog import torch_internals

_TIMEOUT = timedelta(seconds=10)


class StoreFinder:
    """Create it in `init`, so that it holds the store even if the process group is destroyed soon after."""

    def __init__(self, run_name: str) -> None:
        self._prefix = f"distlog/{run_name}"
        port = os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")
        self._master = (os.environ["MASTER_ADDR"], int(port)) if port and port.isdecimal() else None
        self._store = self._of_process_group()

    def connect(self, *, may_host: bool = False) -> dist.Store | None:
        """A new connection, since a shared one would block its other users. None if it is too soon."""
        if self._store is None:
            # In this order, so that ranks agree even when the process group appears between the two looks.
            of_process_group = self._of_process_group()
            self._store = self._at_master(may_host and of_process_group is None) or of_process_group
        return None if self._store is None else dist.PrefixStore(self._prefix, self._store.clone())  # type: ignore[attr-defined]

    def forget(self) -> None:
        """Let go of the store, which has failed or is no longer needed."""
        self._store = None

    def own_address(self) -> str | None:
        """The address by which this host reaches the store's. A host name often resolves to loopback."""
        root = _root(self._store) if self._store is not None else None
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
