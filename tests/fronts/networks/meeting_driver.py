"""As harness/drivers/soak.py, with every way in which the C API's ranks can find each other."""

import socket
import sys
import time
from contextlib import suppress
from threading import Thread

from harness.c_api import file_store
from harness.drivers.soak import SoakDriver


class MeetingDriver(SoakDriver):
    def meet(self, rank, ranks, *, address=None, store=None, party_file=None, name="job", delays=None):
        """Every rank is a node of its own, so that all pairs connect. `delays` has the seconds to wait "before" and
        "after" the first call to the store."""
        delays = delays or {}
        self.store = store and file_store(store, lambda: time.sleep(delays.pop("after", 0)))
        time.sleep(delays.pop("before", 0))
        where = {"address": address, "store": self.store, "party_file": party_file}
        self.comm = self.api.create(rank, ranks, name=name, creation=-1, host_id=f"node{rank}", **where)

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
    MeetingDriver(*sys.argv[1:]).serve()
