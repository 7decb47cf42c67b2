"""The warnings that a rank has rank 0 print, once for the whole job."""

from collections import defaultdict, deque

MAX_WARNINGS_PER_TOPIC = 20


class WarningQueue:
    """Passes each text on once. Any thread or signal handler may add one, so it takes no lock.

    A text can contain a key's name, so their number is limited. The limit is for each topic, so that many
    warnings of one kind cannot suppress the first of another.
    """

    def __init__(self) -> None:
        self._queued: deque[str] = deque()
        self._seen = defaultdict[str, set[str]](set)  # by topic

    def __len__(self) -> int:
        return len(self._queued)

    def add(self, text: str, topic: str) -> None:
        if text not in (seen := self._seen[topic]) and len(seen) < MAX_WARNINGS_PER_TOPIC:
            seen.add(text)
            self._queued.append(text)

    def take(self) -> list[str]:
        """Remove the queued warnings, oldest first. Only one thread may call it."""
        return [self._queued.popleft() for _ in range(len(self._queued))]
