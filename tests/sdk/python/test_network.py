"""What a sandbox can reach of the test host, which has a public and a private address."""

import pytest
from e2b import ALL_TRAFFIC, Sandbox
from support import newest

PUBLIC, PRIVATE = "198.51.100.2", "10.77.0.2"
HOSTS = ["site.test", "other.test", PUBLIC, PRIVATE]


def reached(sandbox, hosts=HOSTS):
    # 6 is a name that does not resolve, 7 a connection that is refused, and 52 one that is closed.
    codes = [sandbox.commands.run(f"curl -so /dev/null {host}; echo $?").stdout for host in hosts]
    assert set(codes) <= {"0\n", "6\n", "7\n", "52\n"}
    return [host for host, code in zip(hosts, codes, strict=True) if code == "0\n"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, HOSTS[:3]),
        ({"allow_internet_access": False}, []),
        ({"network": {"deny_out": ["198.51.100.0/24"]}}, []),
        ({"network": {"deny_out": ["198.51.100.0/24"], "allow_out": [PUBLIC]}}, HOSTS[:3]),
        ({"network": {"deny_out": [ALL_TRAFFIC], "allow_out": ["site.test"]}}, HOSTS[:1]),
        # What is closed by default is not a caller's to open.
        ({"network": {"allow_out": [PRIVATE, "10.0.0.0/8", ALL_TRAFFIC]}}, HOSTS[:3]),
    ],
)
def test_rules_decide_what_is_reached(arguments, expected):
    assert reached(Sandbox.create(**arguments)) == expected


@newest
def test_rules_are_replaced_while_it_runs(Sandbox):
    sandbox = Sandbox.create(allow_internet_access=False)
    rules = {"allow_out": ["other.test"], "deny_out": [ALL_TRAFFIC]}
    sandbox.update_network(rules)
    assert (reached(sandbox), sandbox.get_info().network) == (HOSTS[1:2], rules)
    Sandbox.update_network(sandbox.sandbox_id, {"allow_internet_access": False})
    assert (reached(sandbox), sandbox.get_info().allow_internet_access) == ([], False)
    sandbox.update_network({})
    assert reached(sandbox) == HOSTS[:3]


def test_a_sandbox_cannot_reach_the_api_even_where_the_host_is_open_to_it():
    # The daemon listens on every address, and its config opens this one to sandboxes.
    sandbox = Sandbox.create()

    def fetch(port):
        return sandbox.commands.run(f"curl -s 198.51.100.1:{port}/healthz || true").stdout

    assert (fetch(9100), fetch(8787)) == ("ok\n", "")
