"""A context is one kernel's state. Its cells run one at a time."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from . import events, languages
from .events import Event
from .kernel import Kernel, KernelDied
from .languages import Language

MAX_CONTEXTS = 64
SANDBOX_ID = "E2B_SANDBOX_ID"


class Refusal(Exception):
    """A request that cannot be served, with its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Context:
    def __init__(self, language: Language, cwd: str, sandbox_env: dict[str, str]) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._sandbox_env = sandbox_env
        self._turn = asyncio.Lock()
        self._kernel: Kernel | None = None
        self._is_removed = False
        self._count = 0
        # What the kernel has of the sandbox's variables.
        self._known_env: dict[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, preamble: str = "") -> None:
        async with self._turn:
            kernel = await self._ready_kernel()
            if preamble:
                await kernel.run_silently(preamble)

    async def restart(self) -> None:
        """Ends a cell that runs, too."""
        await self._stop()
        await self.start()

    async def remove(self) -> None:
        self._is_removed = True
        await self._stop()

    async def _stop(self) -> None:
        kernel, self._kernel = self._kernel, None
        if kernel:
            await asyncio.shield(kernel.stop())

    async def _ready_kernel(self) -> Kernel:
        if self._kernel and await self._kernel.is_alive():
            return self._kernel
        await self._stop()
        if self._is_removed:
            raise KernelDied("the context was removed")
        self._count, self._known_env = 0, dict(self._sandbox_env)
        kernel = self._kernel = Kernel(self.language)
        try:
            await kernel.start(self.cwd, {**os.environ, **self._known_env})
        except BaseException:
            await self._stop()
            raise
        return kernel

    async def execute(
        self, code: str, env: dict[str, str], send: Callable[[Event], Awaitable[None]]
    ) -> None:
        """Runs a cell, with `env` set meanwhile. Cancelling this interrupts the cell."""
        await self._turn.acquire()
        try:
            kernel = await self._ready_kernel()
            await self._catch_up(kernel)
            if env:
                await kernel.run_silently(self.language.push_env(env))
            self._count += 1
            await send({"type": "number_of_executions", "execution_count": self._count})
            async for message in kernel.run(code):
                if event := events.of_message(message, self.language):
                    await send(event)
        except KernelDied as death:
            await send(events.error("DeadKernelError", str(death), ""))
        finally:
            # In a task of its own, so that it ends even if the caller has gone.
            task = asyncio.create_task(self._end_turn(bool(env)))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _catch_up(self, kernel: Kernel) -> None:
        """The kernel may have started in another sandbox, whose memory this one has."""
        known, current = self._known_env, dict(self._sandbox_env)
        steps = [self.language.set_env(current)] if known != current else []
        if not self._count or known.get(SANDBOX_ID) != current.get(SANDBOX_ID):
            steps.append(self.language.reseed)
        if code := "\n".join(steps):
            await kernel.run_silently(code)
        self._known_env = current

    async def _end_turn(self, has_env: bool) -> None:
        try:
            if kernel := self._kernel:
                await kernel.settle()
                if has_env:
                    await kernel.run_silently(self.language.pop_env)
        except KernelDied:
            await self._stop()
        finally:
            self._turn.release()


class Contexts:
    def __init__(self) -> None:
        self.sandbox_env: dict[str, str] = {}
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}

    def __iter__(self) -> Iterator[Context]:
        return iter(self._by_id.values())

    def find(self, context_id: str) -> Context:
        if context := self._by_id.get(context_id):
            return context
        raise Refusal(404, f"there is no context {context_id[:64]!r}")

    def default(self, language_name: str) -> Context:
        """The context for code that names only its language."""
        language = find_language(language_name)
        context = self._defaults.get(language.name)
        if not context or context.id not in self._by_id:
            context = self._defaults[language.name] = self._add(language, str(Path.home()))
        return context

    async def create(self, language_name: str, cwd: str) -> Context:
        directory = Path.home() / os.path.expanduser(cwd)
        if not (os.path.isdir(directory) and os.access(directory, os.X_OK)):
            raise Refusal(400, f"cwd: cannot enter {str(directory)[:200]!r}")
        context = self._add(find_language(language_name), str(directory))
        try:
            await context.start()
        except BaseException as error:
            await self.remove(context)
            if isinstance(error, KernelDied):
                raise Refusal(500, str(error)) from error
            raise
        return context

    async def remove(self, context: Context) -> None:
        self._by_id.pop(context.id, None)
        await context.remove()

    def _add(self, language: Language, cwd: str) -> Context:
        if len(self._by_id) >= MAX_CONTEXTS:
            raise Refusal(429, f"the sandbox has {MAX_CONTEXTS} contexts already: remove one")
        context = Context(language, cwd, self.sandbox_env)
        self._by_id[context.id] = context
        return context


def find_language(name: str) -> Language:
    plain = name.strip().lower() or "python"
    if language := languages.BY_NAME.get(plain):
        return language
    if any(plain == language.name for language, _ in languages.OPTIONAL):
        raise Refusal(400, f"language: build this template again, with --language {plain}")
    known = ", ".join(language.name for language in languages.ALL)
    raise Refusal(400, f"language: this template runs {known}, and not {name[:64]!r}")
