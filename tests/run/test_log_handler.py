import logging
import os
import threading

import pytest
import torch.distributed as dist

import distlog
from distlog.worker.log_forwarding import MAX_LINE_LENGTH
from tests.processes import run_ranks
from tests.runs import eventually, log_lines

logger = logging.getLogger("user")


def warn(text):
    logger.warning(text)


LOCATION = f"test_log_handler.py:{warn.__code__.co_firstlineno + 1}"


def marked(folder):
    return [line for line in log_lines(folder) if line.startswith("[rank")]


def warn_on_ranks(rank, folder):
    with distlog.init(folder) as run:
        logging.getLogger().addHandler(distlog.LogHandler(run))
        logger.setLevel(logging.DEBUG)
        run.all_reduce()
        for step in range(5):
            logger.info("too quiet")
            if rank != 1 and step >= rank:
                warn("a corrupt sample")
            run.step()
        run.flush()
        eventually(lambda: marked(folder))
        dist.barrier()
        warn("a corrupt sample")


def test_a_message_appears_once_with_its_ranks_even_if_logged_at_different_steps(tmp_path):
    run_ranks(3, warn_on_ranks, tmp_path)

    assert marked(tmp_path) == [
        f"[ranks 0, 2] WARNING {LOCATION}: a corrupt sample",
        f"[rank 1] also logged the message from {LOCATION}",
    ]


@pytest.fixture
def run(tmp_path):
    with distlog.init(tmp_path) as run:
        run.handler = distlog.LogHandler(run)
        yield run


def use_only_this_handler(run, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [run.handler])  # in the test's body, after pytest's own


def test_a_long_traceback_keeps_its_end_and_control_characters_are_escaped(run, monkeypatch):
    use_only_this_handler(run, monkeypatch)
    try:
        raise KeyError("the end")
    except KeyError:
        logger.exception("\x1b[2J%s", "x" * 3 * MAX_LINE_LENGTH)
    run.close()

    first, *_, last = marked(run.dir)
    assert "\\x1b[2Jxxx" in first
    assert len(first) < MAX_LINE_LENGTH * 1.1
    assert last == "[rank 0] KeyError: 'the end'"


def test_a_burst_of_different_messages_loses_none(run, monkeypatch):
    use_only_this_handler(run, monkeypatch)
    for number in range(2000):
        warn(f"sample {number}")
    run.close()
    assert marked(run.dir) == [f"[rank 0] WARNING {LOCATION}: sample {number}" for number in range(2000)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_what_cannot_go_to_rank_0_goes_to_standard_error(run, monkeypatch, capfd):
    use_only_this_handler(run, monkeypatch)
    logging.root.handlers.append(distlog.LogHandler(run, level=logging.NOTSET))  # as for a second run
    logging.getLogger("distlog").warning("its own")
    if (child := os.fork()) == 0:
        warn("in a worker")
        os._exit(0)
    os.waitpid(child, 0)
    logger.warning("%d", "a bad format")
    run.close()
    warn("after close")

    errors = capfd.readouterr().err
    assert [errors.count(text) for text in ("its own", "in a worker", "after close")] == [1, 1, 1]
    assert "a bad format" in errors
    assert marked(run.dir) == []


def test_a_burst_of_messages_never_waits_for_the_reporter(run, monkeypatch, capfd):
    use_only_this_handler(run, monkeypatch)
    monkeypatch.setattr("distlog.worker.reporter._MAX_QUEUED_LOG_MESSAGES", 600)
    flood = threading.Thread(target=lambda: [warn(f"sample {number}") for number in range(601)], daemon=True)
    with monkeypatch.context() as patch:
        patch.setattr("distlog.worker.reporter._take_oldest", lambda _: [])  # as if the reporter were stuck
        flood.start()
        flood.join(20)
        assert not flood.is_alive()
    logger.error("a last word")
    assert capfd.readouterr().err == "sample 600\na last word\n"


def test_the_handler_requires_a_run():
    with pytest.raises(TypeError, match=r"the Run that distlog\.init returns, not int"):
        distlog.LogHandler(logging.ERROR)
