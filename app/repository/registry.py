"""Which versions serve, kept in step with the disk.

A change loads what is new, swaps the model's entry in one assignment, and only then unloads what
is old. So a request that finds a version, and submits to it without awaiting, always gets it.
"""

import asyncio
import itertools
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from weakref import WeakValueDictionary

from app.errors import Conflict, NotFound, NotReady, UnknownModel
from app.logs import bugs, log
from app.pool import Pool
from app.repository.config import Config
from app.repository.layout import MODEL_FILE
from app.repository.names import MODEL_NAME, check_model_name
from app.repository.records import VersionRecord
from app.repository.served import Served, load_version, locate
from app.repository.store import RECORD_FILE, Store, seal, version_numbers
from app.repository.uploads import write_encoded
from app.settings import Settings
from engine.errors import EngineError, InternalError, InvalidModel

UNLOADED = "unloaded"
NOT_CHOSEN = "left out by version_policy"


@dataclass
class Entry:
    """One model. Both tables have the oldest version first."""

    name: str
    served: dict[str, Served] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # why each other version does not serve
    reason: str = ""  # why none does
    is_override: bool = False  # a load request gave its config or files
    files: tempfile.TemporaryDirectory[str] | None = None  # those files

    def find(self, version: str | None) -> Served:
        if version is None:
            if self.served:
                return next(reversed(self.served.values()))
            raise NotReady(f"model {self.name!r} is not ready: {self.reason}")
        if version in self.served:
            return self.served[version]
        reason = self.reasons.get(version, "no such version")
        fault = NotFound if version not in self.reasons or reason == NOT_CHOSEN else NotReady
        raise fault(
            f"version {version!r} of model {self.name!r} is not served ({reason}); "
            f"the ready versions are {list(self.served)}"
        )


class Registry:
    def __init__(self, store: Store, pool: Pool, settings: Settings) -> None:
        self._store, self._pool, self._settings = store, pool, settings
        self._entries: dict[str, Entry] = {}
        self._stale: dict[str, int] = {}  # changed on disk, with a number that tells changes apart
        self._changes = itertools.count()
        self._looked_this_turn = False
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def open(self) -> None:
        """Load everything on disk. A broken model is logged, and listed with its reason."""
        self._store.sweep()
        self._store.changed_names()
        turns = asyncio.Semaphore(self._pool.settings.device_count)

        async def load(name: str, progress: str) -> None:
            async with turns:
                log.info("loading", extra={"model": name, "progress": progress})
                await self._follow_disk(name)

        names = self._store.names()
        for name in itertools.filterfalse(MODEL_NAME.fullmatch, names):
            log.warning("skipping a folder that cannot name a model", extra={"folder": name})
        names = list(filter(MODEL_NAME.fullmatch, names))
        await asyncio.gather(*(load(n, f"{at}/{len(names)}") for at, n in enumerate(names, 1)))

    def close(self) -> None:
        for entry in self._entries.values():
            if entry.files:
                entry.files.cleanup()

    def current(self, name: str) -> Entry | None:
        """None if there is no such model, or it has to catch up with the disk first."""
        # The requests that run in one turn of the loop had all arrived before it: one look serves.
        if not self._looked_this_turn:
            self._notice_changes()
            self._looked_this_turn = True
            asyncio.get_running_loop().call_soon(setattr, self, "_looked_this_turn", False)
        return None if name in self._stale else self._entries.get(name)

    async def entry(self, name: str) -> Entry:
        if not self.current(name):
            await self._freshen(name)
        if name not in self._entries:
            raise UnknownModel(f"there is no model {name!r}; GET /v2/models lists them")
        return self._entries[name]

    async def entries(self) -> list[Entry]:
        """With the folders that were copied in since the start, which wait for a load."""
        self._notice_changes()
        for name in list(self._stale):
            await self._freshen(name)
        on_disk = filter(MODEL_NAME.fullmatch, self._store.names())
        entries = {name: Entry(name, reason="not loaded") for name in on_disk} | self._entries
        return [entries[name] for name in sorted(entries)]

    def serving(self) -> list[Served]:
        """As things stand, without waiting for any load."""
        return [served for entry in self._entries.values() for served in entry.served.values()]

    async def upload(self, name: str, staged: Path, record: VersionRecord) -> tuple[Served, bool]:
        """The version that has these files, and whether it is new."""
        record = await asyncio.to_thread(seal, staged, record)
        async with self._lock(name):
            if version := self._store.latest_like(name, record):
                await self._follow_disk(name, wake=True)
                if name in self._entries and version in self._entries[name].served:
                    return self._entries[name].served[version], False
        await asyncio.to_thread(self._store.check_room, name)
        shared = await asyncio.to_thread(Config.read, self._store.root / name)
        spec, config = await asyncio.to_thread(locate, name, staged, shared)
        served = await load_version(self._pool, replace(spec, version=""), config, self._settings)
        async with self._lock(name):
            try:
                served.check_text_options()
                version = await asyncio.to_thread(self._store.add_version, name, staged)
            except BaseException:
                await self._pool.unload(served.model)
                raise
            served.move(self._store.root / name / version)
            log.info("uploaded", extra=served.model.labels)
            await self._follow_disk(name, wake=True, uploaded=served)
        return served, True

    async def delete(self, name: str, version: str | None) -> list[str]:
        async with self._lock(name):
            entry = self._entries.get(name, Entry(name))
            if entry.files and not version:  # a load request brought it, and the disk may lack it
                await self._swap(name, None)
                if not (self._store.root / name).exists():
                    return list(entry.served)
            versions = await asyncio.to_thread(self._store.check_removable, name, version)
            self._stale[name] = next(self._changes)  # requests wait, and then see what is left
            try:
                if not entry.files:
                    kept = {v: served for v, served in entry.served.items() if v not in versions}
                    await self._swap(name, replace(entry, served=kept))
                await asyncio.to_thread(self._store.remove, name, version)
            finally:
                await self._follow_disk(name)
        log.info("deleted", extra={"model": name, "versions": versions})
        return versions

    async def load(self, name: str, config: str | None, files: Mapping[str, str]) -> None:
        """Triton's load: read everything afresh, and if any of it fails, change nothing."""
        check_model_name(name)
        async with self._lock(name):
            self._notice_changes()
            seen, folder = self._stale.get(name), self._store.root / name
            await asyncio.to_thread(self._store.wait_for_changes)
            entry = Entry(name, is_override=bool(config or files))
            with ExitStack() as on_failure:
                if files:
                    if len(self._entries.keys() - {name}) >= self._settings.max_models:
                        raise Conflict(self._settings.over_limit("max_models", "one more model"))
                    entry.files = tempfile.TemporaryDirectory(prefix="ipuserve-")
                    folder = Path(on_failure.enter_context(entry.files))
                    await asyncio.to_thread(write_encoded, files, folder, self._settings)
                elif not folder.is_dir():
                    raise NotFound(f"there is no model {name!r} in the repository")
                if failures := await self._fill(entry, folder, config, reuse={}):
                    await asyncio.gather(
                        *(self._pool.unload(s.model) for s in entry.served.values())
                    )
                    raise failures[0]
                on_failure.pop_all()
            await self._swap(name, entry, seen)

    async def unload(self, name: str) -> None:
        await self.entry(name)
        async with self._lock(name):
            versions = version_numbers(self._store.root / name)
            unloaded = Entry(name, reasons=dict.fromkeys(versions, UNLOADED), reason=UNLOADED)
            await self._swap(name, unloaded)

    def _lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    def _notice_changes(self) -> None:
        for name in self._store.changed_names():
            self._stale[name] = next(self._changes)

    async def _freshen(self, name: str) -> None:
        if name in self._stale:
            async with self._lock(name):
                if name in self._stale:
                    await self._follow_disk(name)

    async def _follow_disk(
        self, name: str, *, wake: bool = False, uploaded: Served | None = None
    ) -> None:
        """Serve what the disk holds now. An unloaded model stays so until it gains a version."""
        self._notice_changes()
        seen, folder = self._stale.get(name), self._store.root / name
        await asyncio.to_thread(self._store.wait_for_changes)
        old, versions = self._entries.get(name, Entry(name)), version_numbers(folder)
        entry: Entry | None = None
        if versions and old.reason == UNLOADED and not wake and old.reasons.keys() >= {*versions}:
            entry = replace(old, reasons=dict.fromkeys(versions, UNLOADED))
        elif folder.is_dir():
            reuse = {} if old.is_override else dict(old.served)
            if uploaded:
                reuse[uploaded.version] = uploaded
            await self._fill(entry := Entry(name), folder, None, reuse)
        await self._swap(name, entry, seen)
        if uploaded and not (entry and uploaded.version in entry.served):
            await self._pool.unload(uploaded.model)  # another server has deleted it already

    async def _fill(
        self, entry: Entry, folder: Path, config: str | None, reuse: Mapping[str, Served]
    ) -> list[EngineError]:
        """Load into `entry` the uploaded versions and those that the config chooses."""
        failures: list[EngineError] = []

        def fail(version: str | None, error: EngineError | OSError) -> str:
            if isinstance(error, OSError):
                error = InvalidModel(f"its files cannot be read: {error.strerror}")
            if isinstance(error, InternalError):
                bugs.report(error, model=entry.name, version=version)
            failures.append(error)
            fields = {"model": entry.name, "version": version, "reason": str(error)}
            log.error("could not load", extra=fields)
            return str(error)

        def choose() -> tuple[Config, list[str]]:
            shared = Config.from_json(config, folder) if config else Config.read(folder)
            copied = [v for v in versions if not (folder / v / RECORD_FILE).exists()]
            chosen = shared.choose_versions(copied)
            return shared, [v for v in versions if v in chosen or v not in copied]

        versions = version_numbers(folder)
        try:
            shared, chosen = await asyncio.to_thread(choose)
            if not chosen:
                raise InvalidModel(f"it has no version to serve, such as 1/{MODEL_FILE}")
        except (EngineError, OSError) as error:
            entry.reason = fail(None, error)
            entry.served = {v: reuse[v] for v in versions if v in reuse}
            entry.reasons = {v: entry.reason for v in versions if v not in reuse}
            return failures
        entry.reasons = {version: NOT_CHOSEN for version in versions if version not in chosen}
        for version in chosen:
            try:
                if (served := reuse.get(version)) is None:
                    located = await asyncio.to_thread(locate, entry.name, folder / version, shared)
                    served = await load_version(self._pool, *located, self._settings)
                entry.served[version] = served
            except (EngineError, OSError) as error:
                entry.reason = entry.reasons[version] = fail(version, error)
        return failures

    async def _swap(self, name: str, entry: Entry | None, seen: int | None = None) -> None:
        """`seen` is the change on disk that `entry` takes in."""
        old = self._entries.pop(name, Entry(name))
        if entry:
            self._entries[name] = entry
        if self._stale.get(name) == seen:
            self._stale.pop(name, None)
        for served in old.served.values():
            if not (entry and entry.served.get(served.version) is served):
                await self._pool.unload(served.model)
        if old.files:
            await asyncio.to_thread(old.files.cleanup)
