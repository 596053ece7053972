"""Keys, namespaces and quotas."""

import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import e2b
import httpx
import pytest
from e2b import AuthenticationException, NotFoundException, Sandbox, SandboxException
from support import URL, api, cubelet, daemon, everything, newest


@pytest.fixture
def team():
    """A key to another namespace, which has room for three sandboxes."""
    key = cubelet("key", "create", "-n", "team", "--max-sandboxes", "3", "--note", "the team's")
    yield key
    for each in everything(Sandbox.list(api_key=key)):
        Sandbox.kill(each.sandbox_id, api_key=key)
    cubelet("key", "revoke", key)


def test_no_request_is_served_without_a_valid_key():
    sandbox, own = Sandbox.create(), os.environ["E2B_API_KEY"]
    for wrong in ["e2b_" + "0" * 40, own[:-1], own + "0"]:
        pytest.raises(AuthenticationException, Sandbox.create, api_key=wrong)
        pytest.raises(AuthenticationException, Sandbox.kill, sandbox.sandbox_id, api_key=wrong)
    for path in ["/sandboxes", "/snapshots", "/unknown"]:
        assert httpx.get(URL + path).status_code == 401
    assert httpx.get(f"{URL}/sandboxes", headers={"Authorization": f"Bearer {own}"}).json()
    assert httpx.get(f"{URL}/healthz").text == "ok\n"


def test_a_key_is_stored_hashed_and_is_void_once_revoked():
    made = json.loads(cubelet("key", "create", "--note", "CI", "-o", "json"))
    sandbox = Sandbox.create(api_key=made["key"])
    daemon("crash", "start")
    assert sandbox.get_info().sandbox_id == sandbox.sandbox_id
    listed = json.loads(cubelet("key", "ls", "-o", "json"))
    assert sorted(each["note"] for each in listed) == ["CI", "made at first start"]
    assert made["id"] in cubelet("key", "ls")

    def files_with(text):
        grep = ["grep", "-rlF", "-D", "skip", text, os.environ["CUBELET_ROOT"], "daemon.log"]
        return subprocess.run(grep, capture_output=True, text=True).stdout.split()

    first = f"{os.environ['CUBELET_ROOT']}/api-key"
    assert files_with(made["key"]) == [] and files_with(os.environ["E2B_API_KEY"]) == [first]
    assert "daemon.log" in files_with("made an API key")
    assert os.stat(first).st_mode & 0o777 == 0o600
    token = api("GET", f"/sandboxes/{sandbox.sandbox_id}").json()["envdAccessToken"]
    assert files_with(token) == []
    assert cubelet("key", "revoke", made["id"]) == made["id"]
    pytest.raises(AuthenticationException, sandbox.get_info)


def test_a_key_sees_nothing_of_another_namespace(team):
    mine, theirs = Sandbox.create(), Sandbox.create(api_key=team)
    [listed] = everything(Sandbox.list(api_key=team))
    assert listed.sandbox_id == theirs.sandbox_id
    assert theirs.sandbox_id in cubelet("ls", "-n", "team", "-o", "json")
    pytest.raises(NotFoundException, Sandbox.connect, mine.sandbox_id, api_key=team)
    for endpoint in [
        "GET ",
        "DELETE ",
        "GET /metrics",
        "PUT /network",
        "PUT /paused-retention",
        *(f"POST /{action}" for action in ["pause", "resume", "timeout", "snapshots", "fork"]),
    ]:
        method, action = endpoint.split(" ")
        path = f"/sandboxes/{mine.sandbox_id}{action}"
        assert api(method, path, key=team, json={"timeout": 1}).status_code == 404, endpoint
    assert mine.is_running()

    token = api("GET", f"/sandboxes/{theirs.sandbox_id}", key=team).json()["envdAccessToken"]
    for given in [token, mine.sandbox_id + token[16:], ""]:
        headers = {"E2b-Sandbox-Id": mine.sandbox_id, "X-Access-Token": given}
        assert httpx.get(f"{URL}/files?path=/etc/passwd", headers=headers).status_code == 401


@newest
def test_snapshots_are_their_namespaces_own(team):
    snapshot = Sandbox.create().create_snapshot("private").snapshot_id
    assert everything(Sandbox.list_snapshots(api_key=team)) == []
    for name in [snapshot, "private"]:
        with pytest.raises(SandboxException, match="not found"):
            Sandbox.create(name, api_key=team)
        assert not Sandbox.delete_snapshot(name, api_key=team)


def test_no_burst_gets_past_a_quota(team):
    def create(_):
        return api("POST", "/sandboxes", key=team, json={"templateID": "base"}).status_code

    with ThreadPoolExecutor(8) as threads:
        assert sorted(threads.map(create, range(8))) == [201] * 3 + [429] * 5
    first = everything(Sandbox.list(api_key=team))[0].sandbox_id
    Sandbox.beta_pause(first, api_key=team)
    with pytest.raises(e2b.exceptions.RateLimitException):
        Sandbox.create(api_key=team)
    Sandbox.kill(first, api_key=team)
    assert Sandbox.create(api_key=team).is_running() and Sandbox.create().is_running()


@newest
def test_each_fork_meets_the_quota_on_its_own(team):
    forks = Sandbox.create(api_key=team).fork(count=3)
    assert [type(each) for each in forks] == [Sandbox, Sandbox, e2b.RateLimitException]
