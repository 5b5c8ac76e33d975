"""Sessions: a model's version with a data flow and options. The record on disk is the truth."""

import asyncio
import uuid
from dataclasses import replace
from typing import NamedTuple

from app.errors import Conflict, NotFound
from app.pool import Pool, Scheduling
from app.repository.config import Config
from app.repository.records import SessionRecord
from app.repository.served import Served, load_version, locate
from app.repository.store import Store
from app.settings import Settings


class Session(NamedTuple):
    id: str
    record: SessionRecord
    served: Served


class Sessions:
    """One that another server made, or that predates a restart, is loaded on first use."""

    def __init__(self, store: Store, pool: Pool, settings: Settings) -> None:
        self._store, self._pool, self._settings = store, pool, settings
        self._loaded: dict[str, Session] = {}
        self._loading = asyncio.Lock()

    async def create(self, record: SessionRecord) -> Session:
        self._store.check_session_room()
        session = await self._load(uuid.uuid4().hex, record)
        try:
            await asyncio.to_thread(self._store.add_session, session.id, record)
        except BaseException:
            await self._pool.unload(session.served.model)
            raise
        self._loaded[session.id] = session
        return session

    async def find(self, id: str) -> Session:
        if id in self._loaded and self._store.has_session(id):
            return self._loaded[id]
        await self._drop_deleted()
        if (record := self._store.session(id)) is None:
            raise NotFound(f"there is no session {id!r}")
        async with self._loading:
            if id not in self._loaded:
                self._loaded[id] = await self._load(id, record)
            return self._loaded[id]

    async def delete(self, id: str) -> None:
        await asyncio.to_thread(self._store.remove_session, id)
        await self._drop_deleted()

    async def _load(self, id: str, record: SessionRecord) -> Session:
        await self._drop_deleted()
        folder = self._store.root / record.model / record.version
        if not folder.is_dir():
            raise Conflict(f"version {record.version} of {record.model!r} is not in the repository")
        spec, _ = await asyncio.to_thread(locate, record.model, folder)
        # A session speaks of the graph's own tensors, so the config's view does not apply.
        spec = replace(
            spec,
            options=record.options,
            dataflow=record.dataflow,
            scheduling=Scheduling(),
            folder=None,
        )
        served = await load_version(self._pool, spec, Config(folder), self._settings)
        return Session(id, record, served)

    async def _drop_deleted(self) -> None:
        gone = self._loaded.keys() - self._store.session_ids()
        for session in [self._loaded.pop(id) for id in gone]:
            await self._pool.unload(session.served.model)
