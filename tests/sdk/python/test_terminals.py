"""`sandbox.pty`."""

import e2b
import pytest
from e2b import CommandExitException, NotFoundException, PtySize
from support import eventually, is_async, newest, run


class Screen:
    """Hides that the async SDK calls back with a terminal's output, and the sync one iterates."""

    def __init__(self, sandbox, method, *arguments, **options):
        self.pty, self.shown = sandbox.pty, bytearray()
        if is_async(sandbox):
            options["on_data"] = self.shown.extend
        self.handle = getattr(self.pty, method)(*arguments, **options)
        self.events = None if is_async(sandbox) else iter(self.handle)

    def type(self, keys):
        self.pty.send_stdin(self.handle.pid, keys)

    def expect(self, text):
        while self.events and text not in self.shown:
            self.shown += next(self.events)[2]
        eventually(lambda: text in self.shown)


def terminal(sandbox, **options):
    return Screen(sandbox, "create", PtySize(rows=30, cols=100), **options)


def test_a_terminal_has_its_user_directory_variables_and_size(sandbox):
    screen = terminal(sandbox, user="root", cwd="/tmp", envs={"A": "b"})
    screen.type(b"echo $(whoami) $PWD $A $TERM $(stty size)\n")
    screen.expect(b"root /tmp b xterm-256color 30 100\r\n")
    sandbox.pty.resize(screen.handle.pid, PtySize(rows=7, cols=200))
    screen.type(b"stty size; printf '\\xff\\xe2'; exit 5\n")
    screen.expect(b"7 200\r\n\xff\xe2")
    with pytest.raises(CommandExitException) as ended:
        screen.handle.wait()
    assert ended.value.exit_code == 5


def test_ctrl_c_ends_the_job_and_a_kill_ends_every_job(sandbox):
    screen = terminal(sandbox)
    sleepers = "pgrep -c '^sleep$' || true"
    screen.type(b"nohup sleep 1000 & sleep 1000\n")
    eventually(lambda: run(sandbox, sleepers) == "2")
    screen.type(b"\x03")
    eventually(lambda: run(sandbox, sleepers) == "1")
    assert sandbox.pty.kill(screen.handle.pid) is True
    eventually(lambda: run(sandbox, sleepers) == "0" and not sandbox.commands.list())
    assert sandbox.pty.kill(screen.handle.pid) is False
    with pytest.raises(NotFoundException):
        screen.type(b"x")


def test_a_terminal_is_the_same_after_a_reconnect(sandbox):
    first = terminal(sandbox)
    first.type(b"x=41; echo set$x\n")
    first.expect(b"set41")
    first.handle.disconnect()
    second = Screen(sandbox, "connect", first.handle.pid)
    second.type(b"echo got$((x + 1))\n")
    second.expect(b"got42")


@newest
def test_a_terminal_takes_a_stream_of_input_that_cannot_be_closed():
    sandbox = e2b.Sandbox.create()
    screen = terminal(sandbox)
    sandbox.pty.stream_input(screen.handle.pid, ["echo $((6", b" * 7))x\n"])
    screen.expect(b"42x")
    with pytest.raises(e2b.SandboxException, match="Ctrl-D"):
        sandbox.commands.close_stdin(screen.handle.pid)


def test_a_size_that_no_terminal_has_and_a_command_with_no_terminal_are_refused(sandbox):
    with pytest.raises(e2b.InvalidArgumentException, match="size.cols"):
        Screen(sandbox, "create", PtySize(rows=1, cols=70_000))
    plain = sandbox.commands.run("cat", background=True, stdin=True)
    with pytest.raises(e2b.SandboxException, match="no terminal"):
        sandbox.pty.send_stdin(plain.pid, b"x")
