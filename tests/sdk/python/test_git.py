"""`sandbox.git`, against a server on the sandbox's own loopback that asks for a password."""

from pathlib import Path

import pytest
from e2b import GitAuthException, GitUpstreamException
from support import run

SERVER = Path(__file__).with_name("servers") / "git_server.py"
URL = "http://127.0.0.1:8000/origin.git"
LOGIN = {"username": "ann", "password": "secret"}


@pytest.fixture
def git(sandbox):
    sandbox.git.configure_user("Test", "test@site.test")
    sandbox.git.init("work", initial_branch="main")
    sandbox.files.write("work/a b", "one")
    sandbox.git.add("work")
    sandbox.git.commit("work", "It's $(first)")
    return sandbox.git


def test_a_repository_is_changed_and_inspected(sandbox, git):
    assert run(sandbox, "git log --format='%an %s'", cwd="work") == "Test It's $(first)"
    git.create_branch("work", "topic")
    sandbox.files.write("work/new", "")
    assert git.status("work").untracked_count == 1
    git.add("work", files=["new"])
    assert git.status("work").staged_count == 1
    git.restore("work", ["new"], staged=True)
    assert not git.status("work").has_staged
    git.add("work")
    git.commit("work", "Second", author_name="Other", author_email="other@site.test")
    git.reset("work", mode="hard", target="HEAD~")
    assert git.status("work").is_clean and not sandbox.files.exists("work/new")
    assert git.branches("work").current_branch == "topic"
    git.checkout_branch("work", "main")
    git.delete_branch("work", "topic", force=True)
    assert git.branches("work").branches == ["main"]
    git.set_config("core.abbrev", "9", scope="local", path="work")
    assert git.get_config("core.abbrev", scope="local", path="work") == "9"
    assert git.get_config("core.abbrev") is None


def test_a_remote_is_pushed_to_cloned_and_pulled_with_a_password(sandbox, git):
    git.init("served/origin.git", bare=True, initial_branch="main")
    sandbox.files.write("server.py", SERVER.read_text())
    sandbox.commands.run("python3 ../server.py", cwd="served", background=True)
    run(sandbox, "until (: </dev/tcp/127.0.0.1/8000) 2>/dev/null; do sleep .02; done")

    git.remote_add("work", "origin", URL)
    assert git.remote_get("work", "origin") == URL
    with pytest.raises(GitUpstreamException):
        git.pull("work")
    with pytest.raises(GitAuthException):
        git.clone(URL, "copy")
    git.push("work", remote="origin", branch="main", **LOGIN)
    git.clone(URL, "copy", branch="main", depth=1, **LOGIN)
    assert sandbox.files.read("copy/a b") == "one"

    git.dangerously_authenticate(**LOGIN, host="127.0.0.1:8000", protocol="http")
    git.commit("work", "Empty", allow_empty=True)
    assert git.status("work").ahead == 1
    git.push("work")
    git.pull("copy")
    assert run(sandbox, "git log -1 --format=%s", cwd="copy") == "Empty"
