"""As soak_driver.py, with every way of meeting."""

import ctypes
import socket
import sys
import time
from contextlib import suppress
from ctypes import byref, c_char_p, c_void_p
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import masked_job
from fronts import Api
from harness.drivers.soak import SoakDriver


class Config(masked_job.Config):
    _fields_ = (("party_file", c_char_p),)


class Rank(SoakDriver):
    def meet(self, rank, ranks, *, address=None, store=None, party_file=None, name="job", delays=None):
        """Every rank is a node of its own, so that all pairs connect. `delays` has the seconds to wait "before" and
        "after" the first call to the store."""
        delays = delays or {}
        config = Config(ctypes.sizeof(Config), rank, ranks, -1, name.encode(), -1, host_id=b"node%d" % rank)
        if address:
            config.address = ctypes.addressof(address := ctypes.create_string_buffer(address.encode()))
        if store:
            front = SimpleNamespace(step=lambda: time.sleep(delays.pop("after", 0)))
            config.store = ctypes.addressof(Api.store_in(front, store))
            time.sleep(delays.pop("before", 0))
        config.party_file = party_file and bytes(party_file)
        self.comm = c_void_p()
        self.use("comm_create", byref(config), byref(self.comm))

    def forward(self, port, host):
        """Passes each connection to this port of loopback on to the host, until the process is killed."""

        def copy(source, sink):
            with suppress(OSError):
                while data := source.recv(1 << 16):
                    sink.sendall(data)
                sink.shutdown(socket.SHUT_WR)

        with socket.create_server(("127.0.0.1", port)) as server:
            for _ in range(1000):
                near = server.accept()[0]
                try:
                    far = socket.create_connection((host, port))
                except OSError:
                    near.close()
                    continue
                for ends in ((near, far), (far, near)):
                    Thread(target=copy, args=ends).start()


if __name__ == "__main__":
    Rank(*sys.argv[1:]).serve()
