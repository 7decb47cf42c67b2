"""Two nodes, as network namespaces with one cable between them."""

import contextlib
import os
import shutil
import sys

import pytest

import distlog
from tests.processes import run_command, started
from tests.runs import event_points, eventually, points

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(240),
    pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2"),
]

# No collective of its own, so that training shows whether distlog holds it up.
SCRIPT = """
import pathlib, time, distlog
with distlog.init("run", hang_after=4) as run:
    run.all_reduce()
    for stage in ("cut", "restored", "done"):
        for _ in range(20):
            run.log({"rank": run.rank})
            run.step()
        pathlib.Path(f"{run.rank} awaits {stage}").touch()
        while not pathlib.Path(stage).exists():
            with run.phase("data"):
                time.sleep(0.05)
"""


@pytest.fixture
def nodes():
    names = [f"distlog-{os.getpid()}-{node}" for node in range(2)]
    with contextlib.ExitStack() as cleanup:
        for name in names:
            run_command("ip", "netns", "add", name)
            cleanup.callback(run_command, "ip", "netns", "delete", name)
        run_command(
            "ip", "-n", names[0], "link", "add", "cable", "type", "veth", "peer", "cable", "netns", names[1]
        )
        for node, name in enumerate(names):
            run_command("ip", "-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", "cable")
            for device in ("lo", "cable"):
                run_command("ip", "-n", name, "link", "set", device, "up")
        yield names


def test_a_cut_link_names_the_far_ranks_holds_up_nobody_and_loses_nothing(tmp_path, nodes):
    (tmp_path / "train.py").write_text(SCRIPT)
    folder = tmp_path / "run"

    def findings(kind):
        return [finding for finding in distlog.read(folder).findings if finding.kind == kind]

    with contextlib.ExitStack() as running:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
        torchrun += ["--master-addr=192.0.2.1", "--master-port=29500"]
        agents = [
            running.enter_context(
                started(
                    "ip", "netns", "exec", name, *torchrun, f"--node-rank={node}", "train.py", cwd=tmp_path
                )
            )
            for node, name in enumerate(nodes)
        ]
        eventually(lambda: len(list(tmp_path.glob("* awaits cut"))) == 4, timeout=120)
        run_command("ip", "-n", nodes[1], "link", "set", "cable", "down")
        (tmp_path / "cut").touch()
        eventually(lambda: len(list(tmp_path.glob("* awaits restored"))) == 4)
        eventually(lambda: len(findings("lost_rank")) == 2)
        run_command("ip", "-n", nodes[1], "link", "set", "cable", "up")
        eventually(lambda: len(findings("recovered")) == 2, timeout=60)
        (tmp_path / "restored").touch()
        (tmp_path / "done").touch()
        assert [agent.wait(60) for agent in agents] == [0, 0]

    assert sorted(finding.ranks for finding in findings("lost_rank")) == [(2,), (3,)]
    assert points(folder) == {"rank": [(step, 1.5) for step in range(60)]}
    assert event_points(folder)["rank"][40:] == [(step, 1.5) for step in range(40, 60)]
