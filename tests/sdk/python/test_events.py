"""Lifecycle events, webhooks, and the audit record. The node's `allow` opens only 127.0.0.1."""

import base64
import hashlib
import json
import os
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from e2b import Sandbox
from support import api, apply, cubelet, daemon, eventually

PREFIX = "sandbox.lifecycle."
SECRET = "a signature secret"


class Receiver(ThreadingHTTPServer):
    """Keeps what is posted to it, and answers with `status`."""

    def __init__(self, address="127.0.0.1", port=0, tls=False):
        super().__init__((address, port), Handler)
        self.posts, self.status = [], 200
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain("hook.pem", "hook.key")
            self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def accepted(self):
        return [json.loads(body) for _, _, body, status in self.posts if status == 200]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        assert isinstance(self.server, Receiver)
        body, status = self.rfile.read(int(self.headers["content-length"])), self.server.status
        self.server.posts.append((self.path, self.headers, body, status))
        self.send_response(status)
        self.send_header("location", "/elsewhere")
        self.end_headers()


@pytest.fixture(autouse=True)
def no_webhook_is_left():
    yield
    for each in api("GET", "/events/webhooks").json():
        assert api("DELETE", f"/events/webhooks/{each['id']}").status_code == 200


def register(url, **fields):
    events = [PREFIX + "created", PREFIX + "killed"]
    usual = {"name": "hook", "url": url, "events": events, "signatureSecret": SECRET}
    return api("POST", "/events/webhooks", json=usual | fields)


def events_of(sandbox, query="orderAsc=true"):
    return api("GET", f"/events/sandboxes/{sandbox.sandbox_id}?{query}").json()


def types(events):
    return " ".join(each["type"].removeprefix(PREFIX) for each in events)


def signature(secret, body):
    return base64.b64encode(hashlib.sha256(secret.encode() + body).digest()).decode().rstrip("=")


def daemon_log():
    return Path("daemon.log").read_text()


def test_a_sandboxs_events_outlive_it_and_the_daemon():
    sandbox = Sandbox.create(metadata={"user": "ada"})
    sandbox.set_timeout(600)
    sandbox.update_network({"deny_out": ["198.51.100.0/24"]})
    sandbox.pause()
    sandbox.connect()
    sandbox.create_snapshot()
    sandbox.kill()
    daemon("stop", "start")
    events = events_of(sandbox)
    assert types(events) == "created updated updated paused resumed checkpointed killed"
    data = [each["eventData"] for each in events]
    assert all(each["sandbox_metadata"] == {"user": "ada"} for each in data)
    assert "set_timeout" in data[1]
    assert data[2]["network_egress"]["denyOut"] == ["198.51.100.0/24"]
    assert data[-1]["kill_reason"] == "request"
    assert data[-1]["execution"]["memory_mb"] > 0
    assert (events[0]["sandboxTemplateId"], events[0]["sandboxTeamId"]) == ("base", "default")
    assert len({each["id"] for each in events}) == len(events)

    assert types(events_of(sandbox, "offset=1&limit=2")) == "checkpointed resumed"
    both = f"types={PREFIX}paused&types={PREFIX}created"
    assert types(events_of(sandbox, both)) == "paused created"
    assert api("GET", "/events/sandboxes?limit=1").json() == events[-1:]
    for query in ["limit=101", "types=killed", "offset=-1"]:
        refusal = api("GET", f"/events/sandboxes?{query}")
        assert refusal.status_code == 400
        assert query.split("=")[0] in refusal.text


def test_a_claimed_sandbox_is_created_once_and_counted_to_its_key():
    containers = [{"name": "main", "image": "host", "command": ["sleep", "1000"]}]
    apply("SandboxSet", "warm", {"replicas": 1, "template": {"spec": {"containers": containers}}})
    cubelet("wait", "set/warm")
    for timeout in [300, 20]:
        sandbox = Sandbox.create("warm", timeout=timeout)
        sandbox.kill()
        assert types(events_of(sandbox)) == "created killed"
        assert "claim by e2b:" in cubelet("audit", sandbox.sandbox_id)
    cubelet("rm", "--force", "set/warm")


def test_the_record_names_the_key_and_no_other_namespace_sees_it():
    key = cubelet("key", "create", "-n", "other").split()[0]
    actor = "e2b:" + hashlib.sha256(key.encode()).hexdigest()[:12]
    hook = register("http://127.0.0.1:1").json()
    sandbox = Sandbox.create(api_key=key, envs={"TOKEN": "value-of-token"})
    sandbox.files.write("note", "value-of-file")
    sandbox.files.read("note")
    sandbox.commands.run("echo value-of-token", user="root", cwd="/tmp")
    reading = sandbox.commands.run("read line", background=True, stdin=True)
    reading.disconnect()
    eventually(lambda: "detach" in cubelet("audit", sandbox.sandbox_id))
    again = sandbox.commands.connect(reading.pid)
    sandbox.commands.send_stdin(reading.pid, "\n")
    again.wait()
    sandbox.kill()

    assert "value-of-" not in cubelet("audit", "-A", "-o", "json")
    lines = cubelet("audit", sandbox.sandbox_id, "--kind", "change,command,file", "-o", "json")
    entries = [json.loads(line) for line in lines.splitlines()]
    assert {each["actor"] for each in entries} == {actor}
    actions = " ".join(each["action"] for each in entries if each["action"] != "update")
    assert actions == "create upload download start exit start detach exit delete"
    assert [each["file"]["bytes"] for each in entries if "file" in each] == [13, 13]
    totals = json.loads(cubelet("usage", "-n", "other", "-o", "json"))
    assert [each["actor"] for each in totals] == [actor]
    assert events_of(sandbox) == []
    assert types(api("GET", "/events/sandboxes", key=key).json()) == "killed created"
    assert api("GET", "/events/webhooks", key=key).json() == []
    assert api("DELETE", f"/events/webhooks/{hook['id']}", key=key).status_code == 404


def test_a_webhook_is_signed_over_tls_and_its_secret_cannot_be_read():
    Sandbox.create()
    receiver = Receiver(tls=True)
    made = register(f"https://localhost:{receiver.server_port}/in?a=b")
    assert made.status_code == 201
    hook, path = made.json(), f"/events/webhooks/{made.json()['id']}"
    assert set(hook) == {"id", "teamId", "name", "createdAt", "enabled", "url", "events"}
    assert api("GET", path).json() == hook
    sandbox = Sandbox.create()
    target, headers, body, _ = eventually(lambda: receiver.posts)[0]
    assert (target, headers["e2b-webhook-id"]) == ("/in?a=b", hook["id"])
    assert headers["e2b-signature"] == signature(SECRET, body)
    assert json.loads(body)["sandbox_id"] == sandbox.sandbox_id

    changed = api("PATCH", path, json={"signatureSecret": "another", "name": "new"})
    assert changed.json() == hook | {"name": "new"}
    sandbox.kill()
    eventually(lambda: types(receiver.accepted()).endswith("killed"))
    _, headers, body, _ = receiver.posts[-1]
    assert headers["e2b-signature"] == signature("another", body)
    shown = [cubelet("ls", kind, "-o", "json") for kind in ["secrets", "configmaps"]]
    for text in [*shown, cubelet("audit", "-A", "-o", "json"), daemon_log()]:
        assert SECRET not in text

    assert api("PATCH", path, json={"enabled": False}).json()["enabled"] is False
    unseen = Sandbox.create()
    api("PATCH", path, json={"enabled": True})
    unseen.kill()
    eventually(lambda: receiver.accepted()[-1]["sandbox_id"] == unseen.sandbox_id)
    assert types(e for e in receiver.accepted() if e["sandbox_id"] == unseen.sandbox_id) == "killed"
    api("DELETE", path)
    eventually(lambda: not os.listdir("root/webhooks"))


def test_deliveries_are_repeated_across_a_crash_and_follow_no_redirect():
    receiver = Receiver()
    receiver.status = 307
    register(f"http://127.0.0.1:{receiver.server_port}")
    sandbox = Sandbox.create(timeout=3)
    end = time.time() + 3
    eventually(lambda: len(receiver.posts) >= 2)
    daemon("crash")
    eventually(lambda: time.time() > end)
    receiver.status = 200
    daemon("start")
    eventually(lambda: types(receiver.accepted()) == "created killed")
    killed = receiver.accepted()[1]
    assert killed["sandbox_id"] == sandbox.sandbox_id
    assert killed["event_data"]["kill_reason"] == "timeout"
    assert {path for path, *_ in receiver.posts} == {"/"}
    assert len({body for _, _, body, _ in receiver.posts}) == 2
    assert len({each[1]["e2b-delivery-id"] for each in receiver.posts}) == len(receiver.posts)


def test_a_name_that_comes_to_lead_to_a_closed_address_is_not_dialled():
    receiver = Receiver()
    closed = Receiver("127.0.0.2", receiver.server_port)
    hosts = Path("/etc/hosts")
    usual = hosts.read_text()
    assert register(f"http://hook.test:{receiver.server_port}").status_code == 201
    hosts.write_text(f"{usual}\n127.0.0.2 hook.test\n")
    Sandbox.create()
    eventually(lambda: "hook.test is on this machine" in daemon_log())
    hosts.write_text(f"{usual}\n127.0.0.1 hook.test\n")
    eventually(lambda: types(receiver.accepted()) == "created")
    assert closed.posts == []


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"url": "http://127.0.0.2"}, "network.allow"),
        ({"url": "http://[::1]:80"}, "network.allow"),
        ({"url": "file:///etc/passwd"}, "url: write an http"),
        ({"events": ["created"]}, "events: created is not"),
        ({"events": []}, "events: name at least one"),
        ({"signatureSecret": None}, "signatureSecret: it is missing"),
        ({"name": ""}, "name: give text"),
    ],
)
def test_a_webhook_that_cannot_work_is_refused_by_its_cause(fields, words):
    refusal = register(**{"url": "http://127.0.0.1:1"} | fields)
    assert refusal.status_code == 400
    assert words in refusal.text
