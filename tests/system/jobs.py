"""Scripts to launch, and what they must leave behind."""

import json

import pytest

import distlog
from tests.runs import event_points, points

# What a shell, torchrun, srun or sbatch might split, expand or take for its own.
ARGUMENTS = [
    *("two words", "", "it's", '"quoted"', "back\\slash", "two\nlines", "*", "a;b&c", "`id`", "$(id)"),
    *("$HOME", "$$", "${local_rank}", "%j", "--", "--nnodes=9", "--n", "-m", "--help"),
]

TRAIN = """
import json, os, pathlib, socket, sys
import torch.distributed as dist
import distlog

run = distlog.init("run")
dist.init_process_group("gloo")
for step in range(3):
    run.log({"loss": step + run.rank}, n=run.rank + 1)
    run.log({"rows": run.rank + 1}, reduce="sum")
    merged = run.all_reduce()
    run.step()
seen = dict(arguments=sys.argv[1:], host=socket.gethostname(), local=os.environ["LOCAL_RANK"], **merged)
pathlib.Path(f"{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.barrier()
run.close()
dist.destroy_process_group()
"""

# Its peers would go on for longer than the test may take.
FAIL = """
import os, sys, time
sys.exit(7) if os.environ["RANK"] == "1" else time.sleep(600)
"""


def script(folder, source):
    path = folder / "my $$ script.py"
    path.write_text(source)
    return path


def check_training(folder, hosts):
    """`hosts` has the node of each rank."""
    rows = sum(rank + 1 for rank in range(len(hosts)))
    mean_rank = sum(rank * (rank + 1) for rank in range(len(hosts))) / rows
    expected = {
        "loss": [(step, pytest.approx(step + mean_rank)) for step in range(3)],
        "rows": [(step, rows) for step in range(3)],
    }
    assert points(folder / "run") == expected
    assert event_points(folder / "run") == expected
    assert not distlog.read(folder / "run").findings
    assert [path.name for path in folder.glob("run*")] == ["run"]
    for rank, host in enumerate(hosts):
        assert json.loads((folder / f"{rank}.json").read_text()) == {
            "arguments": ARGUMENTS,
            "host": host,
            "local": str(hosts[:rank].count(host)),
            "loss": pytest.approx(2 + mean_rank),
            "rows": rows,
        }
