"""static.py DIRECTORY CERTIFICATE KEY: serves files on port 443."""

import functools
import ssl
import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

directory, certificate, key = sys.argv[1:]
server = ThreadingHTTPServer(
    ("", 443), functools.partial(SimpleHTTPRequestHandler, directory=directory)
)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(certificate, key)
server.socket = context.wrap_socket(server.socket, server_side=True)
server.serve_forever()
