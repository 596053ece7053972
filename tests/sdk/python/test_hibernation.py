"""Pauses, snapshots and forks on a machine that has CRIU. The quota is two sandboxes."""

import uuid

import pytest
from e2b import CommandExitException, PtySize, RateLimitException, Sandbox, Template, wait_for_port
from support import api, cubelet, daemon, eventually, inspect_sandbox, run, serve, visit


def is_hibernated(sandbox):
    return inspect_sandbox(sandbox)["status"].get("hibernated", False)


def test_commands_and_terminals_go_on_under_another_daemon():
    sandbox = Sandbox.create()
    command = sandbox.commands.run("read code; exit $code", background=True, stdin=True)
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.send_stdin(terminal.pid, b"word=kept; touch ready\n")
    eventually(lambda: sandbox.files.exists("ready"))
    sandbox.files.watch_dir("/tmp")
    sandbox.pause()
    assert is_hibernated(sandbox)
    daemon("crash", "start")

    sandbox.connect()
    assert {it.pid for it in sandbox.commands.list()} == {command.pid, terminal.pid}
    again = sandbox.commands.connect(command.pid)
    sandbox.commands.send_stdin(command.pid, "7\n")
    with pytest.raises(CommandExitException) as ended:
        again.wait()
    assert ended.value.exit_code == 7
    sandbox.pty.send_stdin(terminal.pid, b"echo $word >new; mv new word\n")
    eventually(lambda: sandbox.files.exists("word"))
    assert sandbox.files.read("word") == "kept\n"


def test_a_request_wakes_a_sandbox_that_its_timeout_has_hibernated():
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    serve(sandbox, "0.0.0.0", 8000)
    sandbox.set_timeout(0)
    eventually(lambda: is_hibernated(sandbox))
    assert visit(sandbox, 8000).status_code == 200


def test_a_hibernated_sandbox_has_no_place_in_the_quota():
    first, second = Sandbox.create(), Sandbox.create()
    first.pause()
    Sandbox.create()
    with pytest.raises(RateLimitException):
        first.connect()
    assert is_hibernated(first)
    second.kill()
    assert run(first.connect(), "echo awake") == "awake"


def test_an_idle_sandbox_shows_as_running_and_any_call_wakes_it():
    sandbox = Sandbox.create()
    serve(sandbox, "0.0.0.0", 8000)
    command = sandbox.commands.run("read word", background=True, stdin=True)
    command.disconnect()
    cubelet("update", sandbox.sandbox_id, "--hibernate-after-idle", "1")
    for use in [
        lambda: visit(sandbox, 8000).status_code == 200,
        lambda: sandbox.files.exists("/etc"),
        lambda: command.pid in [it.pid for it in sandbox.commands.list()],
    ]:
        eventually(lambda: is_hibernated(sandbox))
        sandbox.set_timeout(600)
        assert sandbox.is_running()
        assert sandbox.get_info().state == "running"
        assert is_hibernated(sandbox)
        assert use()
    eventually(lambda: is_hibernated(sandbox))
    sandbox.pause()
    assert sandbox.get_info().state == "paused"
    assert visit(sandbox.connect(), 8000).status_code == 200


def test_a_built_template_starts_its_command_once():
    start = "echo $RANDOM$RANDOM >>/tmp/starts; python3 -m http.server 8000"
    template = Template().from_base_image().set_start_cmd(start, wait_for_port(8000))
    Template.build(template, "warm")
    first, second = Sandbox.create("warm"), Sandbox.create("warm")
    [started] = first.files.read("/tmp/starts").split()
    assert second.files.read("/tmp/starts").split() == [started]
    assert visit(first, 8000).status_code == visit(second, 8000).status_code == 200
    assert "uses it" in api("DELETE", "/templates/warm").text
    first.kill()
    second.kill()
    assert api("DELETE", "/templates/warm").is_success
    eventually(lambda: not cubelet("ls", "snapshots", "-q", "-l", "cubelet.dev/warm-start"))


def test_the_boot_id_stays_exactly_when_the_memory_does():
    def boot_id(sandbox):
        return sandbox.files.read("/proc/sys/kernel/random/boot_id")

    sandbox = Sandbox.create()
    sandbox.commands.run("sleep 1000", background=True)
    first = boot_id(sandbox)
    assert uuid.UUID(first.strip())
    sandbox.pause()
    assert boot_id(sandbox.connect()) == first
    [fork] = sandbox.fork()
    assert boot_id(fork) == first
    sandbox.pause()
    assert api("POST", f"/sandboxes/{sandbox.sandbox_id}/resume", json={"memory": False}).is_success
    assert boot_id(sandbox) != first


def test_a_resume_without_memory_keeps_the_files():
    sandbox = Sandbox.create()
    sandbox.commands.run("sleep 1000", background=True)
    sandbox.files.write("file", "kept")
    sandbox.pause()
    assert api("POST", f"/sandboxes/{sandbox.sandbox_id}/resume", json={"memory": False}).is_success
    assert (sandbox.commands.list(), sandbox.files.read("file")) == ([], "kept")


def test_a_fork_and_a_clone_go_on_while_the_source_keeps_its_streams():
    source = Sandbox.create()
    script = "word=kept; touch ready; read more; echo $word $more"
    command = source.commands.run(script, background=True, stdin=True)
    eventually(lambda: source.files.exists("ready"))
    watcher = source.files.watch_dir("/tmp")
    snapshot = source.create_snapshot().snapshot_id
    for copy_of in [lambda: source.fork()[0], lambda: Sandbox.create(snapshot)]:
        copy = copy_of()
        again = copy.commands.connect(command.pid)
        copy.commands.send_stdin(command.pid, "copy\n")
        assert again.wait().stdout == "kept copy\n"
        assert run(copy, "echo $E2B_SANDBOX_ID") == copy.sandbox_id
        copy.kill()
    assert (
        Sandbox.create(source.create_snapshot(mode="filesystem").snapshot_id).commands.list() == []
    )
    source.commands.send_stdin(command.pid, "source\n")
    assert command.wait().stdout == "kept source\n"
    source.files.write("/tmp/new", "")
    eventually(watcher.get_new_events)
