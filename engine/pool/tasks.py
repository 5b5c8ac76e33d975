"""What a worker does for each kind of job."""

from engine.errors import EngineError
from engine.pool.channel import Progress
from engine.pool.messages import Answer, Drop, Task
from engine.pool.settings import PoolSettings


class Workbench:
    def __init__(self, settings: PoolSettings, progress: Progress) -> None:
        self._settings = settings
        self._progress = progress

    def do(self, task: Task) -> Answer:
        return Answer(None if isinstance(task, Drop) else EngineError("there is no compiler yet"))

    def tidy(self) -> None:
        pass
