"""Brings versions into service, and takes them out of it."""

import asyncio
import time
from collections.abc import Collection
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from app.logs import log
from app.pool import ModelSpec, Pool
from app.repository.config import Config
from app.repository.reconcile import build_interface
from app.repository.served import Served, locate
from app.repository.trash import Hold, empty_trash
from app.repository.warmup import warm_up
from app.settings import Settings
from engine.errors import Unavailable


class Loader:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool, self._settings = pool, settings
        self._retiring: dict[asyncio.Task[None], Collection[Served]] = {}

    async def load_folder(self, name: str, folder: Path, shared: Config | None = None) -> Served:
        return await self.load(*await asyncio.to_thread(locate, name, folder, shared))

    async def load(self, spec: ModelSpec, config: Config) -> Served:
        began, pool, settings = time.monotonic(), self._pool, self._settings
        async with AsyncExitStack() as on_failure:
            hold = Hold(spec.root)
            on_failure.push_async_callback(self._let_go, hold)
            model = await pool.load(replace(spec, held_at=hold.path))
            on_failure.push_async_callback(pool.unload, model)
            interface = await asyncio.to_thread(build_interface, model, config, settings.max_batch)
            served = Served(model, interface, config, hold)
            await warm_up(pool, served, settings)
            on_failure.pop_all()
        if config.ignored:
            fields = {**model.labels, "settings": config.ignored}
            log.info("ignoring config settings that have no meaning here", extra=fields)
        if not spec.options.enforce_memory and spec.dataflow is None:
            log.warning(
                "enforce_memory is off: it is served even if it does not fit", extra=model.labels
            )
        log.info("loaded", extra={**model.labels, "seconds": round(time.monotonic() - began, 3)})
        return served

    async def can_serve(self, served: Served) -> bool:
        """Not if its files have changed since it was loaded."""
        try:
            await self._pool.check(served.model)
        except Unavailable:
            return False
        return True

    def retire(
        self, versions: Collection[Served], files: TemporaryDirectory[str] | None = None
    ) -> None:
        """Unload them, and remove their `files`, once their accepted requests have finished."""

        async def unload(served: Served) -> None:
            await self._pool.unload(served.model)
            await self._let_go(served.hold)

        async def unload_all() -> None:
            await asyncio.gather(*map(unload, versions))
            if files:
                await asyncio.to_thread(files.cleanup)

        if versions or files:
            task = asyncio.create_task(unload_all())
            self._retiring[task] = versions
            task.add_done_callback(self._retiring.pop)

    async def _let_go(self, hold: Hold) -> None:
        hold.release()
        await asyncio.to_thread(empty_trash, self._settings.repository)

    async def retired(self, name: str | None = None, *, busy_too: bool = False) -> None:
        """Wait for what is being retired of one model, or of all."""
        awaited = [
            task
            for task, versions in self._retiring.items()
            if all(name in (None, served.name) for served in versions)
            and (busy_too or not any(served.model.unfinished for served in versions))
        ]
        if awaited:
            await asyncio.wait(awaited)
