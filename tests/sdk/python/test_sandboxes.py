"""The lifecycle of a sandbox, through the control API."""

import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import e2b
import pytest
from e2b import NotFoundException, SandboxException, SandboxQuery, SandboxState
from support import (
    IS_NEWEST,
    all_pages,
    api,
    cubelet,
    daemon,
    eventually,
    inspect_sandbox,
    newest,
)

ODD = {"a b&c=d": "50% + 1/2 é", "plain": ""}


def ids(sandboxes):
    return [each.sandbox_id for each in sandboxes]


def ends_in(sandbox, seconds, call):
    """Whether `call` makes the sandbox end that long after it."""
    before = datetime.now(UTC) - timedelta(milliseconds=1)
    call()
    after, span = datetime.now(UTC), timedelta(seconds=seconds)
    return before + span <= sandbox.get_info().end_at <= after + span


def pausing(Sandbox, timeout):
    if IS_NEWEST:
        return Sandbox.create(timeout=timeout, lifecycle={"on_timeout": "pause"})
    return Sandbox.beta_create(timeout=timeout, auto_pause=True)


def test_a_sandbox_is_made_described_and_killed(Sandbox):
    sandbox = Sandbox.create(metadata=ODD)
    info = sandbox.get_info()
    assert (info.sandbox_id, info.template_id, info.name) == (sandbox.sandbox_id, "base", "base")
    assert (info.metadata, info.state, info.memory_mb) == (ODD, SandboxState.RUNNING, 1024)
    assert round((info.end_at - info.started_at).total_seconds()) == 300
    assert Sandbox.get_info(sandbox.sandbox_id) == info
    assert sandbox.get_host(80) == f"80-{sandbox.sandbox_id}.localhost:8787"
    assert sandbox.is_running()
    [listed] = json.loads(cubelet("ls", "-o", "json"))
    assert listed["metadata"]["uid"] == sandbox.sandbox_id

    assert sandbox.kill() is True
    assert Sandbox.kill(sandbox.sandbox_id) is False
    assert not sandbox.is_running()
    for call in [sandbox.get_info, sandbox.connect, sandbox.beta_pause]:
        pytest.raises(NotFoundException, call)
    pytest.raises(NotFoundException, sandbox.set_timeout, 5)
    pytest.raises(NotFoundException, Sandbox.connect, "no-such-id")


def test_a_timeout_can_be_moved_and_a_connect_only_extends_it(Sandbox, sandbox):
    assert ends_in(sandbox, 86_400, lambda: sandbox.set_timeout(1_000_000))
    assert ends_in(sandbox, 1000, lambda: sandbox.set_timeout(1000))
    assert ends_in(sandbox, 100, lambda: Sandbox.set_timeout(sandbox.sandbox_id, 100))
    assert ends_in(sandbox, 200, lambda: sandbox.connect(timeout=200))
    end = sandbox.get_info().end_at
    assert Sandbox.connect(sandbox.sandbox_id, timeout=10).is_running()
    assert sandbox.get_info().end_at == end
    sandbox.set_timeout(0)
    eventually(lambda: not sandbox.is_running() and cubelet("ls", "-q") == "")


def test_a_timeout_kills_or_pauses(Sandbox):
    killed, paused = Sandbox.create(timeout=1), pausing(Sandbox, 1)
    eventually(lambda: not killed.is_running() and not paused.is_running())
    pytest.raises(NotFoundException, killed.get_info)
    assert paused.get_info().state == SandboxState.PAUSED
    assert ends_in(paused, 50, lambda: paused.connect(timeout=50))
    paused.set_timeout(0)
    eventually(lambda: paused.get_info().state == SandboxState.PAUSED)


def test_a_paused_sandbox_has_no_timeout_until_it_is_resumed(Sandbox, sandbox):
    assert sandbox.beta_pause() is (True if IS_NEWEST else None)
    assert Sandbox.beta_pause(sandbox.sandbox_id) is not True
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert not sandbox.is_running()
    assert "shutdownTime" not in json.dumps(inspect_sandbox(sandbox))
    pytest.raises(NotFoundException, sandbox.set_timeout, 5)
    assert ends_in(sandbox, 70, lambda: Sandbox.connect(sandbox.sandbox_id, timeout=70))
    assert sandbox.is_running()
    sandbox.beta_pause()
    assert ends_in(sandbox, 300, lambda: Sandbox.connect(sandbox.sandbox_id, timeout=0))
    sandbox.beta_pause()
    assert sandbox.kill()


def test_lists_are_filtered_and_paged(Sandbox):
    made = [Sandbox.create(metadata={"n": str(n), **(ODD if n % 2 else {})}) for n in range(5)]
    made[1].beta_pause()
    cubelet("run", "-d", "--name", "not-theirs", "host", "sleep", "1000")

    def found(**query):
        return ids(all_pages(Sandbox.list(query=SandboxQuery(**query))))

    assert found() == ids(made[::-1])
    assert found(metadata=ODD) == ids([made[3], made[1]])
    assert found(metadata={**ODD, "n": "3"}) == ids([made[3]])
    assert found(state=[SandboxState.PAUSED]) == ids([made[1]])
    assert len(found(state=[SandboxState.PAUSED, SandboxState.RUNNING])) == 5
    if IS_NEWEST:
        assert found(started_after=made[3].get_info().started_at) == ids([made[4], made[3]])
        assert (len(found(template="base")), found(template="other")) == (5, [])
        assert ids(all_pages(Sandbox.list(order="asc", limit=2))) == ids(made)

    pages = Sandbox.list(limit=2)
    assert ids(pages.next_items()) == ids([made[4], made[3]])
    made[3].kill()
    assert ids(all_pages(Sandbox.list(limit=1, next_token=pages.next_token))) == ids(made[2::-1])
    uid = json.loads(cubelet("inspect", "-o", "json", "not-theirs"))["metadata"]["uid"]
    assert Sandbox.kill(uid) is False
    cubelet("rm", "--force", "not-theirs")


def test_metrics_show_what_it_uses(sandbox):
    cubelet("exec", sandbox.sandbox_id, "--", "sh", "-c", "head -c 8M /dev/urandom >/tmp/big")
    last = sandbox.get_metrics()[-1]
    assert (last.cpu_count, last.mem_total) == (sandbox.get_info().cpu_count, 1 << 30)
    assert 8 << 20 <= last.disk_used < last.disk_total
    assert last.mem_used > 0
    samples = sandbox.get_metrics(start=last.timestamp - timedelta(hours=1))
    assert len(samples) >= 2 and 0 < max(each.cpu_used_pct for each in samples) <= 100
    assert sandbox.get_metrics(start=last.timestamp + timedelta(hours=1)) == []
    assert sandbox.get_metrics(end=last.timestamp - timedelta(hours=1)) == []


@newest
def test_sizes_are_chosen_at_a_create_and_at_a_resume(Sandbox):
    def limits():
        return inspect_sandbox(sandbox)["spec"]["containers"][0]["resources"]["limits"]

    sandbox = Sandbox.create(cpu_count=1, memory_mb=256)
    assert limits() == {"cpu": "1", "memory": "256Mi"}
    sandbox.connect(on_resume={"memory_mb": 512})
    assert sandbox.get_info().memory_mb == 256
    sandbox.pause()
    with pytest.raises(SandboxException, match="memoryMB"):
        sandbox.connect(on_resume={"memory_mb": 1 << 30})
    assert sandbox.get_info().state == SandboxState.PAUSED
    sandbox.connect(on_resume={"memory_mb": 512})
    assert limits() == {"cpu": "1", "memory": "512Mi"}


@newest
def test_retention_runs_only_while_it_is_paused(Sandbox):
    def hours_left():
        expiry = sandbox.get_info().paused_expires_at
        return expiry and round((expiry - datetime.now(UTC)) / timedelta(hours=1))

    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "paused_retention": 7200})
    lifecycle = {"on_timeout": "pause", "auto_resume": False, "paused_retention": 7200}
    assert (sandbox.get_info().lifecycle, hours_left()) == (lifecycle, None)
    sandbox.set_timeout(0)
    eventually(lambda: hours_left() == 2)
    assert '"shutdownPolicy": "Delete"' in json.dumps(inspect_sandbox(sandbox))
    sandbox.set_paused_retention(5 * 3600)
    assert hours_left() == 5
    sandbox.connect()
    assert hours_left() is None
    sandbox.pause()
    assert hours_left() == 5
    sandbox.set_paused_retention(None)
    assert hours_left() is None
    pytest.raises(SandboxException, sandbox.set_paused_retention, 10)


@newest
def test_a_create_that_is_sent_again_makes_nothing():
    with ThreadPoolExecutor() as threads:
        made = list(threads.map(lambda _: e2b.Sandbox.create(idempotency_key="k-1"), range(4)))
    daemon("crash", "start")
    made.append(e2b.Sandbox.create(idempotency_key="k-1"))
    assert set(ids(made)) == set(ids(all_pages(e2b.Sandbox.list()))) == {made[0].sandbox_id}
    with pytest.raises(SandboxException, match="another request"):
        e2b.Sandbox.create(idempotency_key="k-1", timeout=9)


@pytest.mark.parametrize("end", ["crash", "stop"])
def test_tokens_and_timeouts_survive_a_restart(end):
    running, paused = e2b.Sandbox.create(metadata=ODD), e2b.Sandbox.create()
    paused.beta_pause()
    before = [running.get_info(), paused.get_info()]
    doomed = e2b.Sandbox.create(timeout=2)
    daemon(end, "start")
    assert [running.get_info(), paused.get_info()] == before
    assert running.is_running() and paused.connect().is_running()
    eventually(lambda: not doomed.is_running())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"template": "no-such"}, "404: template 'no-such' not found"),
        ({"timeout": -1}, "400: timeout: "),
        ({"timeout": 86_401}, "400: timeout: 86401"),
        ({"metadata": {"n": 1}}, "400: metadata.n: "),
        ({"metadata": {"n": "x" * 70_000}}, "400: metadata: it exceeds"),
        ({"envs": {"A=B": "c"}}, "400: .*A=B"),
        ({"network": {"deny_out": ["300.1.1.1"]}}, "400: network.denyOut: "),
        ({"network": {"mask_request_host": "a\r\nb: c"}}, "400: network.maskRequestHost"),
    ],
)
def test_a_bad_create_names_its_cause_and_leaves_nothing(arguments, words):
    with pytest.raises(SandboxException, match=words):
        e2b.Sandbox.create(**arguments)
    eventually(lambda: cubelet("ls", "-q") == "")


def test_odd_paths_and_methods_are_routed_after_the_key_is_checked():
    own = f"/sandboxes/{e2b.Sandbox.create().sandbox_id}"
    for status, requests in {
        200: ["GET /sandboxes/", "GET //v2/%73andboxes//", f"GET /v2{own}/", "GET /v2/snapshots"],
        404: ["DELETE /sandboxes/metrics", "POST /sandboxes/metrics/pause", "GET /sandboxes/%ff"]
        + ["POST /sandboxes//pause", "DELETE /templates/a%2Fb", f"GET {own}%2Fmetrics"],
        501: ["PATCH /sandboxes", f"HEAD {own}", f"GET {own}/pause"]
        + ["PUT /sandboxes/metrics", "PUT /templates/tags", "GET /v2/v2/sandboxes", "GET /"]
        + ["POST /healthz", "GET /healthz/", "HEAD /metrics", "GET /v2/metrics", "PUT /v2/x/"],
    }.items():
        for request in requests:
            answer = api(*request.split())
            assert (answer.status_code, answer.headers.get("allow")) == (status, None), request
            if status == 501 and not request.startswith("HEAD"):
                assert answer.json()["message"].endswith(f"the endpoint {request}")
            assert api(*request.split(), key="wrong").status_code == 401, request
    assert api("HEAD", "/healthz", key="wrong").status_code == 200


def test_requests_that_no_sdk_makes_get_clear_answers():
    def answer(method, path, **request):
        response = api(method, path, **request)
        assert response.json()["code"] == response.status_code
        return f"{response.status_code} {response.json()['message']}"

    assert answer("POST", "/sandboxes", content="{").startswith("400 the body is not JSON")
    assert answer("POST", "/sandboxes", content="[]") == "400 the body is not a JSON object"
    assert "templateID" in answer("POST", "/sandboxes")
    assert answer("POST", "/sandboxes", content=b" " * (1 << 20) + b"{}").startswith("413 ")
    for query in ["limit=0", "state=asleep", "nextToken=x", "metadata=x", "startedAfter=x"]:
        assert answer("GET", f"/v2/sandboxes?{query}").startswith(f"400 {query.split('=')[0]}: ")
    assert answer("GET", "/teams") == "501 Cubelet does not support the endpoint GET /teams"
    assert api("GET", "/sandboxes", headers={"X-Long": "x" * 66_000}).status_code == 431
    newer = {"templateID": "base", "novel": [1], "network": {"novel": 1}, "metadata": None}
    assert api("POST", "/v2/sandboxes", json=newer).status_code == 201
