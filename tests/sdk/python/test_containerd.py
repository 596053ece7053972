"""A sandbox's short life on a daemon whose default class is containerd."""

import subprocess

from e2b import Sandbox
from support import daemon


def tasks():
    ctr = ["ctr", "--address", "containerd/socket", "--namespace", "cubelet", "tasks", "ls"]
    return subprocess.run(ctr, check=True, capture_output=True, text=True).stdout


def test_a_sandbox_runs_commands_and_keeps_its_files_and_processes():
    sandbox = Sandbox.create(envs={"GREETING": "hello"})
    assert "RUNNING" in tasks()
    sandbox.files.write("note.txt", "kept")
    assert sandbox.commands.run("echo $GREETING $(whoami) $(cat note.txt)").stdout == (
        "hello user kept\n"
    )
    sleeper = sandbox.commands.run("sleep 1000", background=True)

    sandbox.beta_pause()
    assert "PAUSED" in tasks()
    daemon("crash")
    daemon("start")
    sandbox = Sandbox.connect(sandbox.sandbox_id)
    assert sandbox.files.read("note.txt") == "kept"
    assert [each.pid for each in sandbox.commands.list()] == [sleeper.pid]
    assert sandbox.kill()
