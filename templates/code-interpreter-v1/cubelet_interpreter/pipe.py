"""A kernel's standard output or error, as Jupyter's stream messages."""

import asyncio
import codecs
import contextlib
import os
from collections.abc import Callable
from typing import Any

# More than a pipe holds, so one read empties it.
READ_BYTES = 1 << 20


class Pipe:
    def __init__(self, name: str, deliver: Callable[[dict[str, Any]], None]) -> None:
        self.name = name
        self._reader, self.writer = os.pipe()
        self._deliver = deliver
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        os.set_blocking(self._reader, False)
        asyncio.get_running_loop().add_reader(self._reader, self.drain)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if text := self._decoder.decode(os.read(self._reader, READ_BYTES)):
                self._deliver({"msg_type": "stream", "content": {"name": self.name, "text": text}})

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._reader)
        os.close(self._reader)
        os.close(self.writer)
