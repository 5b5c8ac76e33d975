"""A device's process: `python -m app.pool.worker SOCKET FILE...`. It does one job at a time."""

import gc
import os
import select
import socket
import sys
from contextlib import suppress
from itertools import count

from app.pool import system
from app.pool.channel import HEADER, open_channel
from app.pool.messages import OUT_OF_MEMORY, Answer
from app.pool.settings import PoolSettings
from app.pool.tasks import Workbench

IDLE_MILLISECONDS = 1000


def serve(connection: socket.socket, files: list[int]) -> None:
    jobs, answers, progress = open_channel(files)
    poller = select.poll()
    poller.register(connection, select.POLLIN)

    def read(size: int) -> bytes:
        data = connection.recv(size, socket.MSG_WAITALL)
        while len(data) < size:  # a stop signal cuts the wait short
            if not (more := connection.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError
            data += more
        return data

    length, _ = HEADER.unpack(read(HEADER.size))
    settings: PoolSettings = jobs.decode(read(length), 0)
    system.confine(settings.memory_bytes)
    workbench = Workbench(settings, progress)
    gc.freeze()
    connection.sendall(answers.encode(Answer(None)))

    for number in count(1):
        if not poller.poll(IDLE_MILLISECONDS):
            system.return_free_memory()
        length, arrays = HEADER.unpack(read(HEADER.size))
        progress.begin_job(number)
        connection.sendall(answers.encode(workbench.do(jobs.decode(read(length), arrays))))
        workbench.tidy()


def main() -> None:
    connection, *files = map(int, sys.argv[1:])
    try:
        with suppress(ConnectionError):  # the server has gone
            serve(socket.socket(fileno=connection), files)
    except MemoryError:
        os._exit(OUT_OF_MEMORY)


if __name__ == "__main__":
    main()
