"""guarded_threads.py SOCKETS: connects that many sockets on loopback, uses each, and prints its threads."""

import resource
import socket
import sys
from pathlib import Path

resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
listener = socket.create_server(("127.0.0.1", 0))
pairs = [(socket.create_connection(listener.getsockname()), listener.accept()[0]) for _ in range(int(sys.argv[1]) // 2)]
for caller, accepted in pairs:
    caller.sendall(b"x")
    accepted.recv(1)
print(*(name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")), sep="\n")
