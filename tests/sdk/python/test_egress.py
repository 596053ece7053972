"""The egress proxy: rules by name, headers, secrets, identity tokens and SOCKS5.

The test host runs `servers/outside.py`, with a certificate for site.test, its subdomains and
other.test, which all share one address. Its CA is among the daemon's machine's, and no sandbox's.
"""

import base64
import json
import os
import re
import subprocess
from pathlib import Path

import httpx
import pytest
from e2b import ALL_TRAFFIC, Sandbox, SandboxException, Secret, Template, wait_for_port
from support import URL, api, cubelet, daemon, eventually, run

PUBLIC = "198.51.100.2"
VALUE = "sk-the/real+key"
HIDDEN = "*" * len(VALUE)
ONLY_SITE = {"deny_out": [ALL_TRAFFIC], "allow_out": ["site.test"]}
LOG = Path("outside.log")


@pytest.fixture(autouse=True)
def secret():
    LOG.write_text("")
    yield Secret.create("Key", VALUE, metadata={"for": "tests"})
    for each in Secret.list().next_items():
        Secret.destroy(each.secret_id)


def seen():
    return [json.loads(line) for line in LOG.read_text().splitlines()]


def header_rule(host="site.test", **headers):
    return {host: [{"transform": {"headers": headers}}]}


def with_key(**network):
    rules = header_rule(Authorization=f"Bearer {Secret.fill('key')}")
    return Sandbox.create(network={"rules": rules, **network})


def status(sandbox, words):
    """The status of the last answer, or 000."""
    return run(sandbox, f"curl -so /dev/null -w '%{{http_code}} ' {words} || true").split()[-1]


def test_a_name_is_enforced_by_what_the_connection_shows():
    sandbox = Sandbox.create(network=ONLY_SITE)
    neighbour = f"--resolve other.test:443:{PUBLIC} --resolve other.test:80:{PUBLIC}"
    for words, expected in [
        ("http://site.test/", "200"),
        ("-k --http1.1 https://site.test/large", "200"),
        (f"-k {neighbour} https://other.test/", "000"),
        (f"{neighbour} http://other.test/", "000"),
        (f"-k https://{PUBLIC}/", "000"),
        ("-H 'Host: other.test' http://site.test/", "000"),
        ("--request-target http://other.test/ http://site.test/", "421"),
        # The proxy resolves the name itself.
        ("-k --resolve site.test:443:198.51.100.9 https://site.test/", "200"),
    ]:
        assert status(sandbox, words) == expected, words
    reused = "GET / HTTP/1.1\\r\\nHost: site.test\\r\\n\\r\\nGET / HTTP/1.1\\r\\nHost: other.test"
    script = (
        f"exec 3<>/dev/tcp/site.test/80; printf '{reused}\\r\\nConnection: close\\r\\n\\r\\n' >&3"
    )
    assert "HTTP/1.1 421" in run(sandbox, f"{script}; cat <&3")
    assert "other.test" not in LOG.read_text()
    # It is not decrypted, another protocol goes by DNS, and QUIC is refused.
    assert "issuer: CN=ca" in run(sandbox, "curl -skv https://site.test 2>&1")
    assert run(sandbox, "head -n1 </dev/tcp/site.test/5432") == "hello"
    quic = "exec 3<>/dev/udp/site.test/443; echo >&3; timeout 20 head -c1 <&3 2>&1 || true"
    assert "No route to host" in run(sandbox, quic)


def test_a_tenants_name_leads_to_no_private_address_and_not_to_the_host():
    names = ["private.test", "host.test", "localhost"]
    sandbox = Sandbox.create(network={"deny_out": [ALL_TRAFFIC], "allow_out": names})
    for name in names:
        assert status(sandbox, f"--resolve {name}:80:{PUBLIC} http://{name}/") == "000"
    through = Sandbox.create(network={"egress_proxy": {"address": "private.test:1080"}})
    assert (status(through, "http://site.test"), seen()) == ("000", [])


def test_a_denied_name_is_denied_at_any_address_and_its_neighbour_is_not():
    script = f"curl -skf --resolve site.test:443:{PUBLIC} https://$0 >/dev/null; echo $?"
    words = ["run", "--rm", "--deny", "site.test", "host", "sh", "-c", script]
    assert (cubelet(*words, "other.test"), cubelet(*words, "site.test") != "0") == ("0", True)


@pytest.mark.parametrize(("flag", "version"), [("--http1.1", 1), ("--http2", 2)])
def test_a_secret_reaches_its_host_alone_and_no_answer_shows_it(flag, version):
    sandbox = with_key()
    for path in ["/", "/gzip"]:
        said = run(
            sandbox, f"curl -si --compressed {flag} -H 'Authorization: x' https://site.test{path}"
        )
        assert (said.count(f"Bearer {HIDDEN}"), VALUE in said) == (2, False)
    assert [(it["headers"]["authorization"], it["version"]) for it in seen()] == [
        (f"Bearer {VALUE}", version)
    ] * 2
    assert status(sandbox, f"{flag} https://site.test/br") == "502"

    LOG.write_text("")
    assert status(sandbox, f"{flag} -H 'Host: other.test' https://site.test/") == "421"
    assert status(sandbox, f"{flag} -H 'Host: site.test' https://other.test/fronted") == "200"
    assert status(sandbox, "http://site.test/plain") == "200"
    assert status(sandbox, f"{flag} -L https://site.test/redirect") == "200"
    assert [it["path"] for it in seen() if VALUE in json.dumps(it)] == ["/redirect"]
    assert "issuer: CN=ca" in run(sandbox, "curl -sv https://other.test 2>&1")


def test_a_server_with_a_wrong_certificate_gets_nothing():
    rules = header_rule("unnamed.test", Authorization=Secret.fill("key"))
    said = run(Sandbox.create(network={"rules": rules}), "curl -s https://unnamed.test")
    assert ("certificate" in said, seen()) == (True, [])


def test_events_and_websockets_pass_as_they_come():
    sandbox = with_key()
    assert run(sandbox, "head -n1 <(curl -sN --http1.1 https://site.test/events)") == "data: 1"
    client = """
import socket, ssl
peer = socket.create_connection(("site.test", 443))
peer = ssl.create_default_context().wrap_socket(peer, server_hostname="site.test")
peer.send(b"GET /socket HTTP/1.1\\r\\nHost: site.test\\r\\nConnection: Upgrade\\r\\n"
          b"Upgrade: websocket\\r\\nSec-WebSocket-Key: a\\r\\n\\r\\n")
assert b" 101 " in peer.recv(4096)
for word in b"one", b"two":
    peer.send(word + b"\\n")
    print(peer.recv(4096)[2:].decode())"""
    sandbox.files.write("client.py", client)
    assert run(sandbox, "python3 client.py") == f"one Bearer {HIDDEN}\ntwo Bearer {HIDDEN}"


def test_a_new_value_reaches_a_running_sandbox_and_is_stored_encrypted(secret):
    sandbox = with_key()
    assert (secret.name, secret.version, secret.metadata) == ("key", 1, {"for": "tests"})
    assert Secret.update("KEY", "sk-another-value").version == 2
    daemon("crash", "start")
    assert status(sandbox, "https://site.test") == "200"
    assert seen()[-1]["headers"]["authorization"] == "Bearer sk-another-value"
    forms = [VALUE, "sk-another-value", base64.b64encode(VALUE.encode()).decode()]
    patterns = [word for form in forms for word in ("-e", form)]
    search = ["grep", "-rlF", "-D", "skip", "--exclude-dir=images", *patterns]
    assert subprocess.run([*search, os.environ["CUBELET_ROOT"]], capture_output=True).stdout == b""
    with pytest.raises(Exception, match="409"):
        Secret.create("key", "again")
    assert Secret.destroy("key") and not Secret.exists("key")
    assert "no secret key" in run(sandbox, "curl -s https://site.test")


def test_a_randomized_placeholder_is_filled_in_only_where_it_is_sent():
    stand_in = Secret.fill(Secret.create("random", "sk-random", randomized_placeholder=True))
    rules = header_rule(Key=stand_in) | header_rule("other.test", Key=Secret.fill("random"))
    sandbox = Sandbox.create(network={"rules": rules}, envs={"KEY": stand_in})
    run(sandbox, 'curl -s -H "Key: $KEY" https://site.test; curl -s -H "Key: x" https://site.test')
    assert [it["headers"].get("key") for it in seen()] == ["sk-random", None]
    assert status(sandbox, "https://other.test") == "502"
    assert stand_in not in str(sandbox.get_info().network)


def test_the_command_line_gives_a_stand_in_and_no_container_can_read_the_secret():
    cubelet("secret", "create", "API_KEY", stdin=f"\ufeff{VALUE} \r\n \r\n")
    assert "api_key" in cubelet("secret", "ls")
    assert VALUE not in cubelet("secret", "ls", "-o", "json") + cubelet("inspect", "secret/api_key")
    script = """curl -s -H "Key: $API_KEY" https://a.site.test; curl -su "me:$API_KEY" https://a.site.test
                curl -s -H "Key: $API_KEY" https://other.test"""
    said = cubelet("run", "--rm", "--secret", "API_KEY@*.site.test", "host", "sh", "-c", script)
    login = base64.b64encode(f"me:{VALUE}".encode()).decode()
    first, second, third = (it["headers"] for it in seen())
    assert (first["key"], second["authorization"]) == (VALUE, f"Basic {login}")
    assert third["key"] == "cubelet-api_key-stand-in"
    assert VALUE not in said and login.rstrip("=") not in said

    container = {"name": "a", "image": "host", "envFrom": [{"secretRef": {"name": "api_key"}}]}
    pod = {"kind": "Pod", "metadata": {"name": "reader"}, "spec": {"containers": [container]}}
    cubelet("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", **pod}))
    eventually(lambda: "CreateContainerConfigError" in cubelet("ls"))
    cubelet("rm", "--force", "reader")
    cubelet("secret", "rm", "API_KEY")


def test_rules_come_and_go_while_it_runs_and_last_through_a_pause_and_a_fork():
    sandbox = Sandbox.create(network=ONLY_SITE)
    stream = sandbox.commands.run(
        "curl -skN --http1.1 https://site.test/events >got", background=True
    )
    eventually(lambda: run(sandbox, "cat got || true"))
    sandbox.update_network(ONLY_SITE | {"rules": header_rule(Late="yes")})
    assert json.loads(run(sandbox, "curl -sS https://site.test"))["late"] == "yes"
    assert sandbox.commands.list(), "a connection that is still allowed was cut"
    sandbox.update_network({"deny_out": [ALL_TRAFFIC]})
    eventually(lambda: stream.pid not in [it.pid for it in sandbox.commands.list()])

    sandbox = with_key(**ONLY_SITE)
    sandbox.pause()
    for each in [sandbox.connect(), *sandbox.fork()]:
        assert json.loads(run(each, "curl -sS https://site.test"))["authorization"].endswith("*")
    clone = Sandbox.create(sandbox.create_snapshot("egress").snapshot_id)
    assert "authorization" not in json.loads(run(clone, "curl -sS https://site.test"))
    assert Sandbox.delete_snapshot("egress")


def test_a_process_from_a_templates_memory_trusts_the_proxy():
    server = """python3 -c '
import os, socket, ssl, urllib.request
context, mark = ssl.create_default_context(), os.urandom(8).hex().encode()
listener = socket.create_server(("", 8000))
while True:
    with listener.accept()[0] as peer:
        if os.path.exists("/tmp/go"):
            answer = urllib.request.urlopen("https://site.test", context=context)
            peer.send(mark + answer.read())'"""
    Template.build(Template().from_base_image().set_start_cmd(server, wait_for_port(8000)), "warm")
    answers = []

    def two_are_alike():
        with Sandbox.create("warm", network={"rules": header_rule(Key="set")}) as sandbox:
            answers.append(run(sandbox, "touch /tmp/go; cat </dev/tcp/127.0.0.1/8000"))
        assert '"key": "set"' in answers[-1]
        return answers[-1] in answers[:-1]

    eventually(two_are_alike)
    assert api("DELETE", "/templates/warm").is_success
    eventually(lambda: not cubelet("ls", "snapshots", "-q", "-l", "cubelet.dev/warm-start"))


def test_with_the_daemon_down_proxied_traffic_fails_and_the_rest_goes_on():
    os.makedirs("gate", exist_ok=True)
    fetch = f"curl -sk --resolve site.test:443:{PUBLIC} -o /dev/null"
    script = f"""until [ -e /gate/open ]; do sleep 0.05; done
                 ({fetch} https://site.test; echo $?; {fetch} http://{PUBLIC}; echo $?) >/gate/new
                 mv /gate/new /gate/codes; sleep 1000"""
    flags = ["-d", "--name", "box", "-v", "./gate:/gate", "--secret", "key@site.test"]
    cubelet("run", *flags, "host", "sh", "-c", script)
    daemon("crash")
    Path("gate/open").touch()
    eventually(Path("gate/codes").exists)
    daemon("start")
    assert Path("gate/codes").read_text().split() == ["7", "0"]
    cubelet("exec", "box", "--", "curl", "-sf", "https://site.test")
    cubelet("rm", "--force", "box")


@pytest.mark.parametrize("port", [1080, 1443])
def test_tcp_goes_through_a_socks_server_after_the_rules(port):
    proxy = {"address": f"other.test:{port}", "username": "me", "password": "hunter2"}
    proxy |= {"tls": port == 1443}
    sandbox = with_key(egress_proxy=proxy, **ONLY_SITE)
    assert status(sandbox, "https://site.test") == status(sandbox, "http://site.test") == "200"
    assert run(sandbox, "head -n1 </dev/tcp/site.test/5432") == "hello"
    assert status(sandbox, f"--resolve a.site.test:80:{PUBLIC} http://a.site.test") == "000"
    assert [it["socks"] for it in seen() if "socks" in it] == [
        ["me", "hunter2", *target]
        for target in [("site.test", 443), ("site.test", 80), (PUBLIC, 5432)]
    ]
    assert "hunter2" not in str(sandbox.get_info().network)
    sandbox.update_network({"egress_proxy": {"address": f"{PUBLIC}:1"}})
    assert status(sandbox, "http://site.test") == "000"


def test_an_identity_token_names_its_sandbox_and_fits_the_published_key():
    def decode(text):
        return base64.urlsafe_b64decode(text + "==")

    iam = {"tokens": {"aws": Secret.iam_token(audience="sts", token_type="JWT-SVID")}}
    rules = header_rule(Token="${e2b.identity.tokens.aws}")
    sandbox = Sandbox.create(iam=iam, network={"rules": rules})
    said = run(sandbox, "curl -s https://site.test")
    assert re.search(r'"token": "\*+"', said), said
    header, claims, signature = seen()[0]["headers"]["token"].split(".")
    assert json.loads(decode(claims))["aud"] == "sts"
    assert json.loads(decode(claims))["sub"].endswith(f"/ns/default/sandbox/{sandbox.sandbox_id}")

    [key] = httpx.get(f"{URL}/.well-known/jwks.json").json()["keys"]
    prefix = bytes.fromhex("3059301306072a8648ce3d020106082a8648ce3d03010703420004")
    Path("key.der").write_bytes(prefix + decode(key["x"]) + decode(key["y"]))
    halves = (int.from_bytes(decode(signature)[at : at + 32]) for at in (0, 32))
    numbers = [it.to_bytes(it.bit_length() // 8 + 1) for it in halves]
    body = b"".join(bytes([2, len(it)]) + it for it in numbers)
    Path("signature").write_bytes(bytes([0x30, len(body)]) + body)
    verify = "openssl dgst -sha256 -keyform der -verify key.der -signature signature"
    subprocess.run(verify.split(), input=f"{header}.{claims}".encode(), check=True)


def test_the_record_has_lookups_connections_and_secrets_with_their_rules():
    flags = ["--deny", "0.0.0.0/0", "--allow", "site.test", "--secret", "KEY@site.test"]
    script = f"""curl -s other.test; curl -s -H "Key: $KEY" https://site.test
                 curl -s --resolve other.test:80:{PUBLIC} other.test
                 head -n1 </dev/tcp/site.test/5432; curl -s 10.77.0.2:81; true"""
    cubelet("run", "--rm", "--name", "noted", *flags, "host", "bash", "-c", script)
    lines = cubelet("audit", "noted", "--kind", "lookup,connection,secret", "-o", "json")
    entries = [json.loads(line) for line in lines.splitlines()]
    found = {(it["kind"], it["action"], *it["network"].values()) for it in entries}
    assert found >= {
        ("lookup", "deny", "other.test", False, "deny 0.0.0.0/0"),
        ("lookup", "allow", "site.test", True, "allow site.test"),
        ("connection", "allow", "site.test", 443, True, "allow site.test"),
        ("connection", "deny", "other.test", 80, False, "deny 0.0.0.0/0"),
        (
            "connection",
            "allow",
            PUBLIC,
            5432,
            True,
            f"a rule about a name that resolved to {PUBLIC}",
        ),
        ("connection", "deny", "10.77.0.2", 81, False, "deny 0.0.0.0/0"),
    }, found
    assert [it["kind"] for it in entries].count("connection") == 4
    [used] = [it["network"] for it in entries if it["kind"] == "secret"]
    assert (used["secret"], used["host"], VALUE in lines) == ("key", "site.test", False)


def test_a_thousand_streams_are_open_at_once():
    sandbox = Sandbox.create(network=ONLY_SITE)
    client = """
import resource, socket
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
peers, address = [], socket.gethostbyname("site.test")
for _ in range(1000):
    peers.append(socket.create_connection((address, 80)))
    peers[-1].send(b"GET /events HTTP/1.1\\r\\nHost: site.test\\r\\n\\r\\n")
print(sum(peer.recv(4096).startswith(b"HTTP/1.1 200") for peer in peers))"""
    sandbox.files.write("client.py", client)
    assert run(sandbox, "python3 client.py") == "1000"


def test_a_bad_rule_is_refused_by_its_field():
    for rules, field in [
        (header_rule(Host="other.test"), "headers"),
        (header_rule(Key="a\r\nb: c"), "headers.Key"),
        (header_rule(Key="${e2b.secrets.open"), "headers.Key"),
        (header_rule(Key="${e2b.identity.tokens.none}"), "no identity token"),
        (header_rule("*", Key="a"), "host"),
    ]:
        with pytest.raises(SandboxException, match=f"400.*{field}"):
            Sandbox.create(network={"rules": rules})
