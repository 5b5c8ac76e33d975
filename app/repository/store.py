"""The repository on disk, which several servers may share.

    <name>/config.pbtxt, <name>/<version>/model.onnx    Triton's layout
    <name>/<version>/ipuserve.json                      an upload's options and digest
    .ipuserve/models/<name>.json                        the last version number given
    .ipuserve/sessions/<id>.json
    .ipuserve/changes                                   a line with the name of each changed model
    .staging-*/                                         files on their way in or out

Every change is one rename, made under a lock on `changes`. Its methods block.
"""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from app.errors import Conflict, NotFound
from app.repository.names import MODEL_NAME, SESSION_ID, VERSION
from app.repository.records import ModelRecord, SessionRecord, VersionRecord, flush
from app.settings import Settings
from engine.errors import InvalidModel

CONFIG_FILE, RECORD_FILE = "config.pbtxt", "ipuserve.json"


class Store:
    def __init__(self, settings: Settings) -> None:
        self.root = settings.repository.absolute()
        self._settings = settings
        self._own = self.root / ".ipuserve"
        self._journal = self._own / "changes"
        self._journal_read = 0  # bytes

    def names(self) -> list[str]:
        """Of every folder that is not hidden, whether or not it can name a model."""
        return sorted(p.name for p in self.root.iterdir() if p.name[0] != "." and p.is_dir())

    def changed_names(self) -> list[str]:
        """The models that any server has changed since the last call. One `stat` if none."""
        try:
            if self._journal.stat().st_size == self._journal_read:
                return []
        except FileNotFoundError:
            return []
        with self._journal.open("rb") as journal:
            journal.seek(self._journal_read)
            lines, end, _ = journal.read().rpartition(b"\n")
        self._journal_read += len(lines + end)
        return list(filter(MODEL_NAME.fullmatch, lines.decode("latin-1").split()))

    def wait_for_changes(self) -> None:
        """Return once every change that `changed_names` has told of is made, or given up."""
        with suppress(FileNotFoundError), self._journal.open("rb") as journal:
            fcntl.flock(journal, fcntl.LOCK_SH)

    def check_writable(self) -> None:
        if not os.access(self.root, os.W_OK):
            raise Conflict("the repository is read-only, so nothing can be stored or deleted")

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder on the repository's disk, removed afterwards unless it was moved."""
        self.check_writable()
        area = Path(tempfile.mkdtemp(prefix=".staging-", dir=self.root))
        try:
            with (area / "lock").open("wb") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                (area / "files").mkdir()
                yield area / "files"
        finally:
            shutil.rmtree(area, ignore_errors=True)

    def sweep(self) -> None:
        """Remove what a crash left staged. A living server holds the lock of its own."""
        for files in self.root.glob(".staging-*/files"):
            with suppress(OSError), (files.parent / "lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(files.parent)

    def check_room(self, name: str) -> None:
        settings, versions = self._settings, len(version_numbers(self.root / name))
        if not (self.root / name).exists() and len(self.names()) >= settings.max_models:
            raise Conflict(settings.over_limit("max_models", "one more model") + "; delete one")
        if versions >= settings.max_versions:
            raise Conflict(settings.over_limit("max_versions", "one more version") + "; delete one")
        if settings.max_repository_bytes:
            size = 0
            for folder, _, files in os.walk(self.root):  # rglob raises if a folder goes meanwhile
                for path in (Path(folder, file) for file in files):
                    with suppress(FileNotFoundError):  # another upload has moved on
                        size += path.stat().st_size if path.is_file() else 0
            if size > settings.max_repository_bytes:
                subject = f"the repository, at {size:,} bytes,"
                raise Conflict(settings.over_limit("max_repository_bytes", subject))

    def latest_like(self, name: str, record: VersionRecord) -> str | None:
        """The latest version, if it has the same files and options."""
        for version in version_numbers(self.root / name)[-1:]:
            with suppress(InvalidModel):
                latest = VersionRecord.read(self.root / name / version / RECORD_FILE)
                if latest and latest.is_like(record):
                    return version
        return None

    def add_version(self, name: str, staged: Path) -> str:
        """Move sealed files into place, under the next number."""
        folder = self.root / name
        with self._changing(name):
            self.check_room(name)
            version = str(self._claim(name, more=1))
            if folder.exists():
                staged.rename(folder / version)
            else:  # the model and its first version appear together
                with self.staging() as model:
                    staged.rename(model / version)
                    flush(model)
                    model.rename(folder)
            flush(folder)
        return version

    def check_removable(self, name: str, version: str | None) -> list[str]:
        """The versions that would go."""
        folder = self.root / name
        if not (MODEL_NAME.fullmatch(name) and folder.is_dir()):
            raise NotFound(f"there is no model {name!r}")
        versions = version_numbers(folder)
        if version and version not in versions:
            raise NotFound(f"model {name!r} has no version {version!r}; it has {versions}")
        self.check_writable()
        for id in self.session_ids():
            session = self.session(id)
            if session and session.model == name and version in (None, session.version):
                raise Conflict(
                    f"session {id} uses version {session.version} of model {name!r}; "
                    "delete the session first"
                )
        return [version] if version else versions

    def remove(self, name: str, version: str | None) -> None:
        folder = self.root / name
        with self.staging() as bin, self._changing(name):
            self.check_removable(name, version)
            self._claim(name, more=0)
            if version and [path.name for path in folder.iterdir()] != [version]:
                (folder / version).rename(bin / version)
                flush(folder)
            else:
                folder.rename(bin / name)

    def session_ids(self) -> list[str]:
        return [path.stem for path in self._own.glob("sessions/*.json")]

    def session(self, id: str) -> SessionRecord | None:
        return SessionRecord.read(self._session_file(id)) if SESSION_ID.fullmatch(id) else None

    def has_session(self, id: str) -> bool:
        return self._session_file(id).exists()

    def check_session_room(self) -> None:
        self.check_writable()
        if len(self.session_ids()) >= self._settings.max_sessions:
            message = self._settings.over_limit("max_sessions", "one more session")
            raise Conflict(message + "; delete one")

    def add_session(self, id: str, record: SessionRecord) -> None:
        with self._changing():
            self.check_session_room()
            if not (self.root / record.model / record.version).is_dir():
                raise NotFound(f"version {record.version} of {record.model!r} has been deleted")
            record.write(self._session_file(id))

    def remove_session(self, id: str) -> None:
        with self._changing():
            if not (SESSION_ID.fullmatch(id) and self.has_session(id)):
                raise NotFound(f"there is no session {id!r}")
            self._session_file(id).unlink()
            flush(self._own / "sessions")

    def _session_file(self, id: str) -> Path:
        return self._own / "sessions" / f"{id}.json"

    def _claim(self, name: str, more: int) -> int:
        """Record the highest number that the model has ever had, plus `more`."""
        path = self._own / "models" / f"{name}.json"
        before = ModelRecord.read(path) or ModelRecord(last_version=0)
        last = max([before.last_version, *map(int, version_numbers(self.root / name))]) + more
        if last != before.last_version:
            ModelRecord(last_version=last).write(path)
        return last

    @contextmanager
    def _changing(self, name: str | None = None) -> Iterator[None]:
        """Keep other threads and servers out. They are told of a change before it is made, so
        that neither a crash nor a full disk can hide it; see `wait_for_changes`."""
        self.check_writable()
        for part in ("models", "sessions"):
            (self._own / part).mkdir(parents=True, exist_ok=True)
        with self._journal.open("a", encoding="ascii") as journal:
            fcntl.flock(journal, fcntl.LOCK_EX)
            if name:
                print(name, file=journal, flush=True)
            yield
            flush(self._own)
            flush(self.root)


def version_numbers(folder: Path) -> list[str]:
    """Oldest first."""
    for _, folders, _ in os.walk(folder):  # which gives nothing if the model has just gone
        return sorted(filter(VERSION.fullmatch, folders), key=int)
    return []


def seal(staged: Path, record: VersionRecord) -> VersionRecord:
    """Give staged files their record, and put them all on the disk."""
    digest = hashlib.sha256()
    for path in sorted(staged.rglob("*")):
        if path.is_file():
            with path.open("rb") as file:
                digest.update(bytes(path.relative_to(staged)) + b"\0")
                digest.update(hashlib.file_digest(file, "sha256").digest())
        flush(path)
    record = record.model_copy(update={"digest": digest.hexdigest()})
    record.write(staged / RECORD_FILE)
    return record
