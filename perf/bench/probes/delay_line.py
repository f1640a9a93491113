"""delay_line.py MILLISECONDS DEVICE DEVICE: makes two TUN devices, and joins them by a link with that round trip.

It stands in for netem, which many kernels lack. It runs until it is killed.
"""

import fcntl
import os
import select
import struct
import sys
import time
from collections import deque
from contextlib import suppress

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
PACKETS_AT_ONCE = 32


def open_device(name: str) -> int:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI))
    return device


def main() -> None:
    delay = float(sys.argv[1]) / 2e3
    first, second = map(open_device, sys.argv[2:])
    other = {first: second, second: first}
    under_way: deque[tuple[float, int, bytes]] = deque()  # when each packet arrives, and where
    while True:
        wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
        for source in select.select(list(other), [], [], wait)[0]:
            due = time.monotonic() + delay
            with suppress(BlockingIOError):
                for _ in range(PACKETS_AT_ONCE):
                    under_way.append((due, other[source], os.read(source, 1 << 16)))
        now = time.monotonic()
        while under_way and under_way[0][0] <= now:
            _, target, packet = under_way.popleft()
            with suppress(OSError):  # the device is not up yet
                os.write(target, packet)


if __name__ == "__main__":
    main()
