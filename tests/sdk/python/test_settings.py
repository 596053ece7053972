"""What an operator can forbid. `tests/e2e/sdk/outside.rs` has the config."""

import json

import pytest
from e2b import NotEnoughSpaceException, RateLimitException, Sandbox, SandboxException
from support import cubelet


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"template": "host"}, "not found"),
        ({"timeout": 61}, "above the limit of 60"),
        ({"cpu_count": 2}, "cpuCount: 2 is not between 1 and 1"),
        ({"memory_mb": 513}, "memoryMB: 513 is not between 32 and 512"),
    ],
)
def test_a_create_past_a_setting_is_refused(arguments, words):
    with pytest.raises(SandboxException, match=words):
        Sandbox.create(**arguments)


def test_sizes_and_quotas_hold():
    sandbox = Sandbox.create()
    info = sandbox.get_info()
    assert (info.cpu_count, info.memory_mb, sandbox.get_metrics()[-1].disk_total) == (1, 128, 2**24)
    pytest.raises(RateLimitException, Sandbox.create)
    sandbox.files.write("work", "done")
    assert sandbox.create_snapshot("only") == sandbox.create_snapshot("only")
    pytest.raises(RateLimitException, sandbox.create_snapshot)
    sandbox.pause(mode="filesystem")
    assert sandbox.connect().files.read("work") == "done"
    pytest.raises(NotEnoughSpaceException, sandbox.files.write, "big", b"x" * 2**24)


def test_a_templates_deny_rules_are_not_the_callers_to_lift():
    container = {"name": "main", "image": "host"}
    pod = {"spec": {"containers": [container], "network": {"deny": ["0.0.0.0/0"]}}}
    kind = {"apiVersion": "cubelet.dev/v1alpha1", "kind": "SandboxTemplate"}
    template = {**kind, "metadata": {"name": "sealed"}, "spec": {"podTemplate": pod}}
    cubelet("apply", "-f", "-", stdin=json.dumps(template))
    source = Sandbox.create("sealed", network={"deny_out": ["192.0.2.1"]})
    snapshot = source.create_snapshot().snapshot_id
    source.kill()
    clone = Sandbox.create(snapshot)
    clone.update_network({"allow_internet_access": True})
    described = cubelet("inspect", "-o", "json", clone.sandbox_id)
    assert "0.0.0.0/0" in described and "192.0.2.1" not in described
    with pytest.raises(SandboxException, match="the template's own deny rules"):
        clone.update_network({"allow_out": ["site.test"]})
