"""The test host's servers: HTTP, HTTPS with HTTP/2, SOCKS5, and one that speaks first.

usage: outside.py CERTIFICATE KEY LOG. Each request is a line of JSON in LOG.
"""

import asyncio
import base64
import contextlib
import gzip
import hashlib
import json
import socket
import ssl
import struct
import sys

import h2.config
import h2.connection
import h2.events

CERTIFICATE, KEY, LOG = sys.argv[1:]


def log(**entry):
    with open(LOG, "a") as file:
        print(json.dumps(entry), file=file)


def answer(path, headers, version):
    log(path=path, headers=headers, version=version)
    body, own = json.dumps(headers).encode(), {"x-echo": headers.get("authorization", "")}
    if path == "/gzip":
        return 200, own | {"content-encoding": "gzip"}, gzip.compress(body)
    if path == "/br":
        return 200, {"content-encoding": "br"}, body
    if path == "/redirect":
        return 302, {"location": "https://other.test/followed"}, b""
    if path == "/large":
        return 200, {}, b"x" * (8 << 20)
    return 200, own, body


async def http2(reader, writer):
    config = h2.config.H2Configuration(client_side=False, header_encoding="utf-8")
    connection = h2.connection.H2Connection(config)
    connection.initiate_connection()
    while data := await reader.read(1 << 16):
        for event in connection.receive_data(data):
            if isinstance(event, h2.events.RequestReceived):
                headers = dict(event.headers)
                status, own, body = answer(headers[":path"], headers, 2)
                connection.send_headers(event.stream_id, [(":status", str(status)), *own.items()])
                connection.send_data(event.stream_id, body, end_stream=True)
        writer.write(connection.data_to_send())


async def websocket(reader, writer, headers):
    key = headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
    accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
    head = f"Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: {accept}"
    writer.write(f"HTTP/1.1 101 Switching Protocols\r\n{head}\r\n\r\n".encode())
    while line := await reader.readline():
        message = line.strip() + b" " + headers.get("authorization", "").encode()
        writer.write(bytes([0x81, len(message)]) + message)


async def http(reader, writer):
    tls = writer.get_extra_info("ssl_object")
    if tls and tls.selected_alpn_protocol() == "h2":
        return await http2(reader, writer)
    while True:
        first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        headers = {name.lower(): value for name, value in (it.split(": ", 1) for it in lines)}
        path = first.split()[1]
        if path == "/socket":
            return await websocket(reader, writer, headers)
        if path == "/events":
            # The stream stays open after its first event.
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n")
            return await reader.read()
        status, own, body = answer(path, headers, 1)
        head = "".join(f"{n}: {v}\r\n" for n, v in (own | {"content-length": len(body)}).items())
        writer.write(f"HTTP/1.1 {status} OK\r\n{head}\r\n".encode() + body)
        await writer.drain()


async def banner(_, writer):
    writer.write(b"hello\n")


async def socks(reader, writer):
    async def field():
        return await reader.readexactly((await reader.readexactly(1))[0])

    async def copy(source, target):
        while data := await source.read(1 << 16):
            target.write(data)
        target.close()

    await reader.readexactly(1)
    await field()
    writer.write(b"\x05\x02")
    await reader.readexactly(1)
    login = [(await field()).decode() for _ in range(2)]
    writer.write(b"\x01\x00")
    is_name = (await reader.readexactly(4))[3] == 3
    host = (await field()).decode() if is_name else socket.inet_ntoa(await reader.readexactly(4))
    [port] = struct.unpack(">H", await reader.readexactly(2))
    log(socks=[*login, host, port])
    far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"\x05\x00\x00\x01" + bytes(6))
    await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))


async def main():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CERTIFICATE, KEY)
    tls.set_alpn_protocols(["h2", "http/1.1"])
    ports = [(80, http, None), (5432, banner, None), (1080, socks, None), (1443, socks, tls)]
    for port, handler, context in [*ports, (443, http, tls)]:

        async def serve(reader, writer, handler=handler):
            with contextlib.suppress(asyncio.IncompleteReadError, OSError):
                await handler(reader, writer)
            writer.close()

        await asyncio.start_server(serve, "0.0.0.0", port, ssl=context, backlog=2048)
    await asyncio.Event().wait()


asyncio.run(main())
