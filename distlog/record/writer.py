"""Creates the files for a new attempt (a fresh run or a resume) in a run folder, and writes to them."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, islice
from pathlib import Path

from distlog.record import files
from distlog.record.attempt import Attempt
from distlog.record.chunk import Chunk, JournalPacker, SealedChunk, ValuesIndex
from distlog.record.claim import Claim
from distlog.record.files import SIGNATURE, RecordError, Segment, encode_frame
from distlog.record.segments import SegmentWriter
from distlog.schema.entries import End, Entry, InternalWarning, Start
from distlog.utils.files import AppendFile

JOURNAL_BYTES = 2 << 20  # a chunk is sealed when its journal reaches this size
# A logged value counts as this many bytes, and not as the 8 to 40 that it takes in the journal, so that a
# chunk has many steps even with thousands of keys.
_BYTES_PER_VALUE = 3
# About 1 MiB. Larger buffers cost page faults, and more writes mean more waits to get the GIL back.
_FRAMES_PER_WRITE = 10
HEARTBEAT_SECONDS = 1.0  # a running job appends to the run record at least this often
_LIVENESS_TIMEOUT_SECONDS = 2.5  # a job whose run record has not grown for this long is assumed to be dead
_RUN_FOLDER_CONTENTS = ("record", "tensorboard", "meta.txt", "train.log")
_END_FRAME = encode_frame([End()])


class RecordWriter:
    """The sink that writes the run record. Each batch is one journal frame, so it is stored atomically.

    `warn_once` takes a text and its cause. Without it, warnings are only stored in the record.
    """

    def __init__(
        self, folder: Path, path: Path, start: Start, warn_once: Callable[[str, object], None] | None = None
    ) -> None:
        self.claim = Claim(path, start)
        self._folder = folder
        self._attempt = int(path.stem)
        self._record_dir = path.parent
        self._main = self._open(path, self.claim.main_header)
        self._values = self._open(files.values_file(path), self.claim.file_header)
        self._packer = JournalPacker()
        self._segments = SegmentWriter(path, self.claim)
        self._chunk_number, self._chunk = 1, Chunk()
        self._finished: dict[int, Chunk] = {}  # chunks that wait to be sealed, while the folder is away
        self._journal: AppendFile | None = None
        self._journal_size = 0
        self._has_sealed_killed_attempts = False
        self._warn_once = warn_once or self._store_warning
        self._pending_warnings: list[InternalWarning] = []
        self._warned_causes: set[object] = set()

    def write(self, entries: Sequence[Entry]) -> None:
        """Append entries to the journal. An empty batch still adds a frame, which shows the job is alive."""
        path = self._journal_path(self._chunk_number)
        self._journal = self._journal or self._open(path, self.claim.file_header)
        # A journal must define the names of its keys, also after a failed write, or if it was replaced.
        packer, self._packer = self._packer, JournalPacker()
        packer = packer if self._journal.size() == self._journal_size else JournalPacker()
        packed = packer.pack([*self._pending_warnings, *entries])
        frame = encode_frame(packed)
        self._journal_size = self._journal.append(frame) + len(frame)
        # The entries are stored. No OSError may escape below, or the caller would retry and duplicate them.
        self._packer, self._pending_warnings = packer, []
        self._chunk.add(packed, is_from_file=False)
        other_bytes = self._journal_size - self._chunk.value_bytes
        if other_bytes + _BYTES_PER_VALUE * self._chunk.value_count >= JOURNAL_BYTES:
            self._finish_chunk()
        with suppress(OSError):  # the folder has just gone, which the next write reports
            if not self._has_sealed_killed_attempts:
                with self._warn_on_disk_error():
                    self._seal_killed_attempts()
                self._has_sealed_killed_attempts = True
            self._seal_finished_chunks()

    def close(self) -> None:
        """Seal the last chunk and end the attempt. After an OSError, this can be called again."""
        if self._journal:
            self._finish_chunk()
        self._seal_finished_chunks()
        self._main.append(_END_FRAME)

    def _open(self, path: Path, header: bytes) -> AppendFile:
        return AppendFile(self._folder, path, header, self.claim.check)

    def _journal_path(self, chunk_number: int) -> Path:
        return self._record_dir / Segment(self._attempt, chunk_number, chunk_number, "journal").name

    def _finish_chunk(self) -> None:
        self._segments.add_findings(self._chunk.notes)
        self._finished[self._chunk_number] = self._chunk
        self._chunk_number, self._chunk, self._journal = self._chunk_number + 1, Chunk(), None
        self._packer = JournalPacker()

    def _seal_finished_chunks(self) -> None:
        """If sealing fails, the journal stays readable. It is tried again only if the folder was away."""
        for number in list(self._finished):
            with self._warn_on_disk_error():
                self._seal(self._attempt, number, self._finished[number], self._main, self._values)
                del self._finished[number]  # frees its memory before downsampling allocates more
                self.claim.delete(self._journal_path(number))
                self._segments.downsample()
            self._finished.pop(number, None)

    def _seal(self, attempt: int, number: int, chunk: Chunk, main: AppendFile, values: AppendFile) -> None:
        """Write a chunk's values and its segment, and then the entry in the main file that commits them."""
        table = chunk.columns()
        names_frame, sizes = encode_frame(table.names), list[int]()
        others = map(encode_frame, (chunk.step_table(), chunk.histograms, *table.groups))

        def pieces() -> Iterator[bytes]:
            all_frames = chain([names_frame], others)
            while frames := [*islice(all_frames, _FRAMES_PER_WRITE)]:
                sizes.extend(map(len, frames))
                yield b"".join(frames)

        first_offset = values.append(pieces(), sync=True)
        names, step_table, histograms, *offsets = accumulate(sizes[:-1], initial=first_offset)
        self._segments.write(Segment(attempt, number, number, "full"), chunk.per_rank_blocks())
        digest = hashlib.sha256(names_frame).digest()[:16]
        index = ValuesIndex(names, digest, table.starts, offsets, table.last_steps)
        histograms_offset = histograms if chunk.histograms else None
        sealed = SealedChunk(number, chunk.notes, chunk.steps, step_table, histograms_offset, values=index)
        main.append(encode_frame([sealed]), sync=True)

    def _seal_killed_attempts(self) -> None:
        """Seal the journals that killed attempts left, which would pile up in a job that is often preempted.

        A job that was only suspended finds that its run has been resumed, and writes no more. The attempt
        just before this one is skipped, because it may have been suspended in the middle of a write.
        """
        segments = files.list_segments(self._record_dir)
        journals = [s for s in segments if s.kind == "journal" and s.attempt < self._attempt - 1]
        for number in sorted({journal.attempt for journal in journals}):
            with suppress(RecordError, FileNotFoundError):  # an unreadable attempt is left as it is
                self._seal_attempt(number, [journal for journal in journals if journal.attempt == number])
        if journals:
            self._segments.downsample()

    def _seal_attempt(self, number: int, journals: list[Segment]) -> None:
        path = files.main_file(self._folder, number)
        attempt = Attempt(path)
        attempt.refresh(journals)
        if attempt.start is None:
            return
        with path.open("r+b") as file:
            self.claim.check()  # after opening, as in `AppendFile`
            file.write(SIGNATURE)  # only the version's digit changes, so a reader sees a whole signature
            file.truncate(attempt.main_reader.bytes_read)  # removes a frame that the kill left incomplete
        main, values = self._open(path, b""), self._open(files.values_file(path), b"")
        with values.path.open("r+b") as file:
            self.claim.check()
            file.write(SIGNATURE)  # a crash may also have lost it, if the file was never synced
        for chunk_number, chunk in attempt.unsealed.items():
            self._seal(number, chunk_number, chunk, main, values)
        for journal in journals:
            self.claim.delete(path.with_name(journal.name))

    @contextmanager
    def _warn_on_disk_error(self) -> Iterator[None]:
        """Turn an OSError into a warning, unless the folder is away or belongs to another job."""
        try:
            yield
        except OSError as error:
            self.claim.check()
            text = (
                f"the run record in {self._record_dir} could not be compacted ({error}); "
                "no data is lost, but the record takes more disk space"
            )
            self._warn_once(text, ("compaction", error.errno))

    def _store_warning(self, text: str, cause: object) -> None:
        if cause not in self._warned_causes:
            self._warned_causes.add(cause)
            self._pending_warnings.append(InternalWarning(time.time(), text))


def create_attempt(wanted: Path, *, resume: bool) -> Path:
    """Create the main file of a new attempt in the folder `wanted`, and return its path.

    If a job is running in that folder, or the folder holds a run and `resume` is false, the first free folder
    among `wanted-2`, `wanted-3`, ... is used instead. Creating a file is atomic, also on NFS, so jobs that
    start at the same time get different folders without a lock.
    """
    earlier = files.main_files(wanted)
    path = files.main_file(wanted, int(earlier[-1].stem) + 1 if earlier else 1)
    if resume and not (earlier and is_running(earlier[-1])) and _try_create(path):
        return path
    folder, number = wanted, 1
    while _holds_run(folder) or not _try_create(files.main_file(folder, 1)):
        number += 1
        folder = wanted.with_name(f"{wanted.name}-{number}")
    return files.main_file(folder, 1)


def _holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in _RUN_FOLDER_CONTENTS)


def _try_create(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    if any(other > path for other in files.main_files(path.parent.parent)):
        path.unlink()  # a running job has claimed its emptied folder again at the same moment
        return False
    return True


def is_running(main_file: Path) -> bool:
    """Return whether a job is still writing this attempt, by watching its files for a few seconds at most.

    A running job and a killed one both lack an `End` entry, so only the files' growth tells them apart.
    """
    try:
        sizes = _file_sizes(main_file)
        age = time.time() - max(path.stat().st_mtime for path in sizes)
        deadline = time.monotonic() + _LIVENESS_TIMEOUT_SECONDS - max(age, 0)
        while not _has_ended(main_file) and time.monotonic() < deadline:
            time.sleep(0.1)
            if _file_sizes(main_file) != sizes:
                return True
    except OSError as error:
        if error.errno not in files.DELETED_ERRNOS:
            raise
        return True  # the job has just sealed a chunk and deleted its journal
    return False


def _file_sizes(main_file: Path) -> dict[Path, int]:
    sizes = {}
    for path in (main_file, *main_file.parent.glob(f"{main_file.stem}.*.journal")):
        with path.open("rb") as file:  # NFS would answer a plain stat from its cache
            sizes[path] = file.seek(0, os.SEEK_END)
    return sizes


def _has_ended(main_file: Path) -> bool:
    with main_file.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - len(_END_FRAME)))
        return file.read() == _END_FRAME
