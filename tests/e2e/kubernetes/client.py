"""Runs commands in the pod `talker`, and reaches its ports, with Kubernetes' Python client."""

from kubernetes import client, config, stream

config.load_kube_config("admin.kubeconfig")
api = client.CoreV1Api()


def start(script, **wishes):
    return stream.stream(
        api.connect_get_namespaced_pod_exec,
        "talker",
        "default",
        command=["sh", "-c", script],
        stdout=True,
        stderr=True,
        _preload_content=False,
        **wishes,
    )


command = start("read word; echo $word; echo err >&2; exit 7", stdin=True)
command.write_stdin("out\n")
command.run_forever()
assert (command.read_stdout(), command.read_stderr(), command.returncode) == ("out\n", "err\n", 7)

for size in ['{"Width": 100, "Height": 40}', '{"width": 100, "height": 40}']:
    command = start("until stty size | grep '40 100'; do sleep 0.1; done", stdin=True, tty=True)
    command.write_channel(4, size)
    command.run_forever()
    assert (command.read_stdout().strip(), command.returncode) == ("40 100", 0)

forwarder = stream.portforward(
    api.connect_get_namespaced_pod_portforward, "talker", "default", ports="79,80"
)
web = forwarder.socket(80)
web.setblocking(True)
web.sendall(b"GET / HTTP/1.0\r\n\r\n")
assert b"".join(iter(lambda: web.recv(4096), b"")).endswith(b"\r\n\r\ninside\n")
assert forwarder.error(80) is None
assert "accepts connections on port 79" in forwarder.error(79)

# A caller that says its piece and leaves at once.
listen = "print(__import__('socket').create_server(('', 84)).accept()[0].recv(5))"
listener = start(f'timeout 300 python3 -c "{listen}"')
start("until busybox netstat -ltn | grep :84; do sleep 0.1; done").run_forever()
forwarder = stream.portforward(
    api.connect_get_namespaced_pod_portforward, "talker", "default", ports="84"
)
forwarder.websocket.send_binary(b"\0hello")
forwarder.websocket.send_close()
listener.run_forever()
assert listener.read_stdout() == "b'hello'\n"
