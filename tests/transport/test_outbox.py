from distlog.schema.messages import AllReduceRequest, RankReport, TrainingStatus
from distlog.transport.envelopes import Ack, Envelope, decode_ack
from distlog.transport.outbox import Outbox
from distlog.utils import codec


def test_a_rank_polls_for_a_result_only_once_its_request_is_sent():
    """Rank 0 delays its reply to a poll, so an earlier poll would hold the request up for that long."""
    outbox, status = Outbox(1), TrainingStatus(0, "wait", 0)

    def polled():
        batch = outbox.next_batch(lambda: True)
        outbox.acknowledge(batch, Ack())
        return batch.merged.waiting_requests

    outbox.expect_result(7)
    outbox.put(RankReport(0, status))
    assert polled() == {}
    outbox.put(RankReport(0, status, all_reduce=AllReduceRequest(7, 0, 30, {})))
    assert [polled(), polled()] == [{1: 7}] * 2


def test_a_leader_passes_the_suspects_on_to_its_children(monkeypatch):
    monkeypatch.setattr("distlog.transport.outbox._HEARTBEAT_SECONDS", 0)
    leader = Outbox(1)
    leader.put(RankReport(0, TrainingStatus(0, "other", 0)))
    assert leader.serve(2, Envelope()) is None
    ack = decode_ack(codec.encode(Ack(relaxed=True, suspects=(2, 9))))
    leader.acknowledge(leader.next_batch(lambda: True), ack)
    assert leader.serve(2, None).suspects == (2, 9)
