"""Real clients trust the egress proxy with no set-up, and their requests get its headers."""

import json
from pathlib import Path

import pytest
from e2b import Sandbox
from support import run

JAVA = """cat >Get.java <<END
class Get {
  public static void main(String[] words) throws Exception {
    new java.net.URL("$url").openStream().transferTo(System.out);
  }
}
END
/usr/lib/jvm/default-java/bin/java Get.java"""

GO = """cat >get.go <<END
package main
import "net/http"
func main() { if _, err := http.Get("$url"); err != nil { panic(err) } }
END
GOTELEMETRY=off GOTOOLCHAIN=local CGO_ENABLED=0 /usr/lib/go/bin/go run get.go"""

CHROMIUM = """/usr/lib/chromium/chromium --headless --no-sandbox --disable-gpu \
--disable-background-networking --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE site.test' \
--dump-dom $url"""

CLIENTS = {
    "git": "git ls-remote $url",
    "pip": "python3 -m pip --isolated --disable-pip-version-check download --index-url $url none",
    "npm": "npm --no-update-notifier --registry $url ping",
    "requests": "python3 -c \"import requests; requests.get('$url')\"",
    "httpx": "python3 -c \"import httpx; httpx.get('$url')\"",
    "node": "node -e \"fetch('$url')\"",
    "go": GO,
    "java": JAVA,
    "chromium": CHROMIUM,
}


@pytest.mark.parametrize("name", CLIENTS)
def test_a_client_gets_through(name):
    rules = {"site.test": [{"transform": {"headers": {"Client": name}}}]}
    sandbox = Sandbox.create(network={"rules": rules})
    # The server is no registry or repository, so some clients fail after their request.
    said = run(sandbox, f"exec 2>&1; url=https://site.test/; {CLIENTS[name]}\ntrue")
    requests = [json.loads(line) for line in Path("outside.log").read_text().splitlines()]
    assert name in [it["headers"].get("client") for it in requests], said
