"""Times pods from their binding until a watch shows them Running. `run` starts it."""

import argparse
import http.client
import json
import ssl
import statistics
import time
import uuid
from typing import Any

PODS = "/api/v1/namespaces/default/pods"
NODES = {"Cubelet": "node-1", "kubelet on containerd": "node-2"}
WARM_UP = 2
GOAL = 1 / 5


def connect() -> http.client.HTTPSConnection:
    context = ssl.create_default_context(cafile="ca.crt")
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain("admin.crt", "admin.key")
    return http.client.HTTPSConnection("192.0.2.1", 6443, context=context, timeout=300)


def ask(
    connection: http.client.HTTPSConnection, method: str, path: str, body: object = None
) -> http.client.HTTPResponse:
    text = None if body is None else json.dumps(body)
    connection.request(method, path, text, {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status >= 300:
        raise SystemExit(f"{method} {path}: {response.read().decode()}")
    return response


def pod(name: str, node: str, image: str) -> dict[str, Any]:
    container = {"name": "main", "image": image, "imagePullPolicy": "Never"}
    spec = {"nodeName": node, "terminationGracePeriodSeconds": 1, "containers": [container]}
    return {"metadata": {"name": name}, "spec": spec}


def start(node: str, image: str, count: int) -> float:
    """Seconds until `count` pods, bound as they are made, all run. They are then deleted."""
    api, watcher = connect(), connect()
    version = json.load(ask(api, "GET", PODS))["metadata"]["resourceVersion"]
    watch = ask(watcher, "GET", f"{PODS}?watch=true&resourceVersion={version}")
    names = {f"pod-{uuid.uuid4().hex[:12]}" for _ in range(count)}
    began = time.monotonic()
    for name in names:
        ask(api, "POST", PODS, pod(name, node, image)).read()
    pending = set(names)
    while pending:
        seen = json.loads(watch.readline())["object"]
        if seen["status"]["phase"] == "Running":
            pending.discard(seen["metadata"]["name"])
        elif seen["status"]["phase"] != "Pending":
            raise SystemExit(f"a pod on {node} has ended: {seen['status']}")
    took = time.monotonic() - began

    ask(api, "DELETE", PODS).read()
    while names:
        event = json.loads(watch.readline())
        if event["type"] == "DELETED":
            names.discard(event["object"]["metadata"]["name"])
    api.close()
    watcher.close()
    # For clean-up that follows the object's removal.
    time.sleep(0.3 + 0.05 * count)
    return took


def sample(image: str, count: int, rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {label: [] for label in NODES}
    for number in range(rounds):
        for label in sorted(NODES, reverse=number % 2 == 1):
            samples[label].append(start(NODES[label], image, count))
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", required=True)
    parser.add_argument("--rounds", type=int, default=30, help="single pods on each node")
    parser.add_argument("--burst", type=int, default=50, help="pods in a burst")
    parser.add_argument("--bursts", type=int, default=3, help="bursts on each node")
    options = parser.parse_args()
    if min(options.rounds, options.burst, options.bursts) < 1 or options.burst > 110:
        parser.error("each number is 1 or more, and a kubelet takes at most 110 pods")

    sample(options.image, 1, WARM_UP)
    singles = sample(options.image, 1, options.rounds)
    bursts = sample(options.image, options.burst, options.bursts)
    print(f"| node | binding to Running, median of {options.rounds} | slowest ", end="")
    print(f"| pods a second, in bursts of {options.burst} |\n| --- | --- | --- | --- |")
    for label in NODES:
        median, slowest = statistics.median(singles[label]), max(singles[label])
        rate = options.burst / statistics.median(bursts[label])
        print(f"| {label} | {median * 1000:.0f} ms | {slowest * 1000:.0f} ms | {rate:.1f} |")
    ours, theirs = (statistics.median(singles[label]) for label in NODES)
    verdict = "met" if ours <= GOAL * theirs else "missed"
    print(f"\nCubelet takes {ours / theirs:.2f} of the time. The goal, {GOAL:.2f}, is {verdict}.")


if __name__ == "__main__":
    main()
