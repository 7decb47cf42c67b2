import contextlib
import os
import secrets
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.processes import run_command
from tests.system.needs import need

ADDRESSES = {"node-a": "192.0.2.1", "node-b": "192.0.2.2"}


class Node(NamedTuple):
    name: str
    address: str
    namespace: str
    hosts: Path

    @property
    def network(self):
        """Put before a command, this runs it in the node's network."""
        return ("ip", "netns", "exec", self.namespace)

    @property
    def host(self):
        """As `network`, and with the node's own host name and an /etc/hosts that lists both nodes."""
        script = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        return (*self.network, "unshare", "--uts", "--mount", "sh", "-c", script, self.name, self.hosts)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """Two network namespaces with one cable between them. Their ports are theirs alone."""
    need("ip", "unshare", root=True)
    hosts = tmp_path_factory.mktemp("network") / "hosts"
    hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{at} {name}\n" for name, at in ADDRESSES.items()))
    first, second = nodes = [
        Node(name, address, f"distlog-{secrets.token_hex(6)}", hosts) for name, address in ADDRESSES.items()
    ]
    with contextlib.ExitStack() as cleanup:
        for node in nodes:
            run_command("ip", "netns", "add", node.namespace)
            cleanup.callback(remove, node)
        cable = ("cable", "type", "veth", "peer", "cable", "netns", second.namespace)
        run_command(*first.network, "ip", "link", "add", *cable)
        for node in nodes:
            run_command(*node.network, "ip", "address", "add", f"{node.address}/24", "dev", "cable")
            for device in ("lo", "cable"):
                run_command(*node.network, "ip", "link", "set", device, "up")
        yield nodes


def remove(node):
    # Slurm's job steps leave their parent's process tree, but not its namespace.
    for pid in run_command("ip", "netns", "pids", node.namespace).stdout.split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    run_command("ip", "netns", "delete", node.namespace)


@pytest.fixture(autouse=True)
def activated_environment(monkeypatch):
    """The launch scripts take torchrun and python3 from PATH."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
