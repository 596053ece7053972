"""Times E2B's calls for the benchmark. It reads a call's name, and prints its nanoseconds."""

import base64
import http.client
import json
import os
import struct
import sys
import time
from collections.abc import Callable
from functools import partial
from urllib.parse import urlsplit

import httpx
from e2b import Sandbox

URL, WARM_KEY = os.environ["E2B_API_URL"], os.environ["WARM_KEY"]
ECHO, ECHOED = "echo hello", "hello\n"
END_OF_STREAM = 2


def check(output: str) -> None:
    if output != ECHOED:
        sys.exit(f"echo went wrong: its output is {output!r}")


def create_and_run(key: str) -> int:
    began = time.perf_counter_ns()
    with Sandbox.create(api_key=key) as sandbox:
        check(sandbox.commands.run(ECHO).stdout)
        return time.perf_counter_ns() - began


def run(sandbox: Sandbox) -> int:
    began = time.perf_counter_ns()
    check(sandbox.commands.run(ECHO).stdout)
    return time.perf_counter_ns() - began


def run_on_the_wire(connection: http.client.HTTPConnection, token: str, argv: list[str]) -> int:
    message = json.dumps({"process": {"cmd": argv[0], "args": argv[1:]}, "stdin": False}).encode()
    body = struct.pack(">BI", 0, len(message)) + message
    headers = {"Content-Type": "application/connect+json", "X-Access-Token": token}
    began = time.perf_counter_ns()
    connection.request("POST", "/process.Process/Start", body, headers)
    answer = connection.getresponse().read()
    took = time.perf_counter_ns() - began

    output = b""
    end: dict[str, object] = {}
    while answer[0] != END_OF_STREAM:
        length = 5 + struct.unpack(">I", answer[1:5])[0]
        event, answer = json.loads(answer[5:length])["event"], answer[length:]
        output += base64.b64decode(event.get("data", {}).get("stdout", ""))
        end = event.get("end", end)
    check(output.decode() if end and not end.get("exitCode") else f"it ended with {end}")
    return took


def main() -> None:
    key, idle = os.environ["E2B_API_KEY"], Sandbox.create(timeout=86_400)
    info = httpx.get(f"{URL}/sandboxes/{idle.sandbox_id}", headers={"X-API-Key": key}).json()
    connection = http.client.HTTPConnection(urlsplit(URL).netloc)
    on_the_wire = partial(run_on_the_wire, connection, info["envdAccessToken"])
    calls: dict[str, Callable[[], int]] = {
        "cold": partial(create_and_run, key),
        "warm": partial(create_and_run, WARM_KEY),
        "sdk": partial(run, idle),
        "shell": partial(on_the_wire, ["/bin/bash", "-l", "-c", ECHO]),
        "wire": partial(on_the_wire, ECHO.split()),
    }
    for name in sys.stdin:
        print(calls[name.strip()](), flush=True)


if __name__ == "__main__":
    main()
