"""Builds the CPU image with no Docker engine or registry, and runs the demo and the compose file in it."""

import configparser
import contextlib
import json
import sys
from pathlib import Path

import pytest
import yaml

import distlog
from tests.demo.test_demo import SHORT, stragglers
from tests.processes import ROOT, run_command, started
from tests.system.needs import need

pytestmark = [pytest.mark.system, pytest.mark.slow, pytest.mark.timeout(1800)]

# This Python fetches the wheels, so the base needs the same one.
DEBIAN = {(3, 11): "bookworm", (3, 13): "trixie"}.get(sys.version_info[:2])


@pytest.fixture(scope="module")
def services():
    need("docker-compose")
    config = run_command("docker-compose", "--file", ROOT / "docker/compose.yaml", "config").stdout
    return yaml.safe_load(config)["services"]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    """In memory, about 4 GB, because buildah copies the whole image several times."""
    need("buildah", "debootstrap", root=True)
    if not DEBIAN:
        pytest.skip("needs the Python version of a Debian release")
    folder = tmp_path_factory.mktemp("image")
    run_command("mount", "--types=tmpfs", "tmpfs", folder)
    yield folder
    run_command("umount", "--lazy", folder)


def buildah(scratch):
    storage = ("--storage-driver=vfs", "--root", scratch / "storage", "--runroot", scratch / "state")
    return ("env", "BUILDAH_ISOLATION=chroot", f"TMPDIR={scratch}", "buildah", *storage)


def fetching_wheels(folder):
    """Outside the build, so that they come from wherever this machine's pip is set to look."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    wanted = setup["options"]["install_requires"] + setup["options.extras_require"]["tensorboard"]
    download = ("download", "--quiet", "--dest", folder, "--constraint", ROOT / "constraints.txt")
    return started(
        sys.executable, "-m", "pip", *download, *wanted.strip().splitlines(), "setuptools", stderr=None
    )


def make_base(scratch):
    """Debian with Python. Its packages are only unpacked: having dpkg set them up takes twice as long."""
    fetched, root = scratch / "fetched", scratch / "debian"
    options = ("--download-only", "--variant=minbase", "--include=python3-venv")
    run_command("debootstrap", *options, DEBIAN, fetched, timeout=900)
    for package in fetched.rglob("*.deb"):
        run_command("dpkg-deb", "--extract", package, root)
    container = run_command(*buildah(scratch), "from", "scratch").stdout.strip()
    run_command(*buildah(scratch), "add", container, root, "/")
    return run_command(*buildah(scratch), "commit", "--quiet", "--rm", container).stdout.strip()


@pytest.fixture(scope="module")
def container(scratch):
    with fetching_wheels(scratch / "wheels") as pip:
        base = make_base(scratch)
        assert pip.wait(900) == 0
    options = [f"--build-arg=BASE={base}", "--build-arg=PIP_OPTIONS=--no-index --no-compile"]
    options += [f"--build-context=wheels={scratch / 'wheels'}", "--pull-never", "--file=docker/Dockerfile"]
    run_command(*buildah(scratch), "build", *options, "--tag=distlog", ".", cwd=ROOT, timeout=900)
    return run_command(*buildah(scratch), "from", "--pull-never", "localhost/distlog").stdout.strip()


@pytest.fixture(scope="module")
def data(scratch, container):
    """The container's own /data, with the owner that the image gave it."""
    return Path(run_command(*buildah(scratch), "mount", container).stdout.strip(), "data")


@pytest.fixture(scope="module")
def inside(scratch, container):
    """Gives the command line that runs a command in the container, on a node."""

    def command_line(node, *command, env=None):
        # The image was built without byte code, to save time: only what is imported gets compiled.
        env = {"PYTHONPYCACHEPREFIX": "/tmp/bytecode", **(env or {})}
        options = [f"--env={name}={value}" for name, value in env.items()]
        options += [f"--hostname={node.name}", f"--volume={node.hosts}:/etc/hosts:ro"]
        return (*node.network, *buildah(scratch), "run", *options, container, "--", *command)

    return command_line


def test_compose_publishes_only_tensorboard_and_only_on_localhost(services):
    [(name, [port])] = [(name, service["ports"]) for name, service in services.items() if "ports" in service]
    assert name == "tensorboard"
    # Compose 1 prints a port as text, and later versions as a mapping.
    assert (port.split(":")[0] if isinstance(port, str) else port["host_ip"]) == "127.0.0.1"


def test_the_demo_names_the_slowed_rank_and_is_not_root(scratch, container, nodes, inside, data):
    image = json.loads(run_command(*buildah(scratch), "inspect", container).stdout)["OCIv1"]["config"]
    run_command(*inside(nodes[0], *image["Cmd"], *SHORT), timeout=300)
    assert [(found.ranks, found.phase) for found in stragglers(data / "runs/demo")] == [((1,), "data")]
    assert (data / "runs/demo/train.log").stat().st_uid == 1000


def test_the_compose_services_train_on_two_nodes_and_show_it(services, nodes, inside, data):
    need("curl")
    assert [services[node.name]["hostname"] for node in nodes] == [node.name for node in nodes]
    scalars = (
        f"http://{nodes[0].address}:6006/data/plugin/scalars/scalars?run=example/tensorboard&tag=val/loss"
    )
    curl = ("curl", "-sf", "--noproxy", "*", "--retry-all-errors", "--retry", 60, "--retry-delay", 1)

    def start(node, service, *arguments):
        command = inside(node, *service["command"], *arguments, env=service.get("environment"))
        return running.enter_context(started(*command, stdout=None, stderr=None))

    with contextlib.ExitStack() as running:
        agents = [start(node, services[node.name], "--epochs=1") for node in nodes]
        assert [agent.wait(300) for agent in agents] == [0, 0]
        start(nodes[0], services["tensorboard"])
        [[_, step, value]] = json.loads(run_command(*nodes[1].network, *curl, scalars).stdout)

    run = distlog.read(data / "runs/example")
    assert run.timings.ranks == (0, 1)
    [validation] = run.scalar("val/loss")
    assert (step, value) == (validation.step, pytest.approx(validation.value))
