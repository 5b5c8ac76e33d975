"""Sessions: a model's version with a data flow and options. The record on disk is the truth."""

import asyncio
import uuid
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakValueDictionary

from app.errors import Conflict, NotFound
from app.pool import Scheduling
from app.repository.config import Config
from app.repository.loader import Loader
from app.repository.records import SessionRecord
from app.repository.served import Served, locate
from app.repository.store import Store


class Session(NamedTuple):
    id: str
    record: SessionRecord
    served: Served


class Sessions:
    """One that another server made, or that predates a restart, is loaded on first use."""

    def __init__(self, store: Store, loader: Loader) -> None:
        self._store, self._loader = store, loader
        self._loaded: dict[str, Session] = {}
        self._loading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def create(self, record: SessionRecord) -> Session:
        self._store.check_session_room()
        session = await self._load(uuid.uuid4().hex, record)
        try:
            await asyncio.to_thread(self._store.add_session, session.id, record)
        except BaseException:
            self._loader.retire([session.served])
            raise
        self._loaded[session.id] = session
        return session

    async def find(self, id: str) -> Session:
        if id in self._loaded and self._store.has_session(id):
            return self._loaded[id]
        self._drop_deleted()
        if (record := self._store.session(id)) is None:
            raise NotFound(f"there is no session {id!r}")
        async with self._loading.setdefault(id, asyncio.Lock()):
            if id not in self._loaded:
                self._loaded[id] = await self._load(id, record)
            return self._loaded[id]

    async def delete(self, id: str) -> None:
        await asyncio.to_thread(self._store.remove_session, id)
        self._drop_deleted()

    async def _load(self, id: str, record: SessionRecord) -> Session:
        self._drop_deleted()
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
        served = await self._loader.load(spec, Config(folder))
        return Session(id, record, served)

    def _drop_deleted(self) -> None:
        gone = self._loaded.keys() - self._store.session_ids()
        self._loader.retire([self._loaded.pop(id).served for id in gone])
