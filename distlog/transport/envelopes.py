"""The messages on a link: envelopes travel towards rank 0, and acknowledgements travel back."""

from collections import defaultdict

from msgspec import Struct, structs

from distlog.schema.entries import Step
from distlog.schema.key_names import KeyDecoder, KeyEncoder, KeyNames
from distlog.schema.merging import merge_steps
from distlog.schema.messages import RankReport, check_steps
from distlog.schema.totals import Layout
from distlog.transport.media import Demand, Piece
from distlog.utils import codec
from distlog.utils.gil import share_gil


class RankMessage(Struct, frozen=True, array_like=True, gc=False):
    """Encoded reports from one rank. The rank resends the same message until rank 0 acknowledges it."""

    rank: int
    sequence_number: int  # lets rank 0 detect duplicates
    # Without their steps, which are in `Envelope.steps`. Lists would count towards a full garbage collection.
    reports: tuple[bytes, ...]
    next_step: int  # the highest in the reports


class Envelope(Struct, frozen=True, omit_defaults=True):
    """Everything that a rank sends to its parent in one exchange, for itself and for the ranks below it."""

    rank_messages: list[RankMessage] = []
    steps: list[Step] = []  # merged over the ranks by a leader
    waiting_requests: dict[int, int] = {}  # rank -> id of the all_reduce request whose result it waits for
    disconnected: list[int] = []  # ranks whose link has failed or whose process has exited
    problems: list[tuple[int, str]] = []  # each rank whose message was malformed, and the reason
    media: dict[int, list[Piece]] = {}  # by rank, for every rank that has contents which rank 0 may want


class Ack(Struct, frozen=True, omit_defaults=True):
    """Rank 0's acknowledgement of an envelope."""

    must_resend: list[int] = []  # the ranks that must resend their message
    results: list[tuple[bytes, list[int]]] = []  # all_reduce results, each with the ranks that it is for
    active: bool = False  # at least one rank of the job is still making progress
    rank_0_gone: bool = False  # set by a leader: the envelope was not delivered, and never will be
    media: dict[int, Demand] = {}  # by rank; a rank that is left out can drop all that it has described
    relaxed: bool = False  # the ranks may report half as often, and sample sparsely
    suspects: tuple[int, ...] = ()  # the few ranks of the whole job that sample densely even when `relaxed`

    def for_envelope(self, envelope: Envelope) -> "Ack":
        """Return a copy with only the all_reduce results and the demands for the ranks in `envelope`."""
        results = []
        for result, ranks in self.results:
            if waiting := [rank for rank in ranks if rank in envelope.waiting_requests]:
                results.append((result, waiting))
        media = {rank: self.media[rank] for rank in envelope.media if rank in self.media}
        return structs.replace(self, results=results, media=media)


class EnvelopeEncoder:
    """Encodes the envelopes of one link. It sends the name of each key only once."""

    def __init__(self) -> None:
        self._keys = KeyEncoder()

    def encode(self, envelope: Envelope) -> bytes:
        body = codec.encode(envelope, self._keys.index)
        return codec.encode((self._keys.take_names(), body))


class EnvelopeDecoder:
    """Decodes the messages of one `EnvelopeEncoder`, in order. Raises ValueError for a malformed one."""

    def __init__(self) -> None:
        self._keys = KeyDecoder()
        self._decode_body = codec.decoder(Envelope, self._layout)
        self._rank_count = 0  # in the latest envelope, which the next is likely to have too

    def decode(self, message: bytes | memoryview) -> Envelope:
        names, body = _decode_message(message)
        self._keys.add(names)
        envelope: Envelope = self._decode_body(body)
        self._rank_count = len(envelope.rank_messages)
        share_gil(self._rank_count)
        check_steps(envelope.steps, {sent.rank: sent.next_step for sent in envelope.rank_messages})
        return envelope

    def _layout(self, _type: type, index: int) -> Layout:
        share_gil(self._rank_count)  # the decoder calls this once for each step
        return self._keys.layout(index)


_decode_message = codec.decoder(tuple[KeyNames, memoryview])  # the body is not copied
decode_ack = codec.decoder(Ack)
decode_report = codec.decoder(RankReport)


def merge_envelopes(envelopes: list[Envelope]) -> Envelope:
    """Combine envelopes into one, in which each step's values are merged over the ranks."""
    if len(envelopes) == 1:
        return envelopes[0]
    by_steps = defaultdict(list)
    messages, waiting_requests, disconnected, problems, media = [], {}, [], [], {}
    for envelope in envelopes:
        for step in envelope.steps:
            by_steps[step.first_step, step.step].append(step)
        messages += envelope.rank_messages
        waiting_requests.update(envelope.waiting_requests)
        disconnected += envelope.disconnected
        problems += envelope.problems
        media.update(envelope.media)
    return Envelope(messages, merge_steps(by_steps.values()), waiting_requests, disconnected, problems, media)
