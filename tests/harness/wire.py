"""wire.py FILE [SWAP]: joins the two ports of a Cluster's switch, and appends each TCP segment that passes to FILE.

SWAP is "handles", to swap the two handles in the first segment that has two, or SIZE,FIRST,SECOND, to swap the bytes at
those offsets from the end of the first segment to node 0 that has about that size. It prints what it has swapped.
"""

import pickle
import select
import socket
import sys

ETH_P_ALL, SOL_PACKET, PACKET_VNET_HDR = 3, 263, 15
# With the virtio header a frame keeps its offloads, so it may be longer than the MTU and needs no checksum.
IP_START = 10 + 14
HANDLE, HANDLE_BYTES = b"hushring\0\2\4\x0a\0\0", 64
RECORD_OVERHEAD = 300  # more than the guard adds to the writes of one message


def open_port(name):
    port = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
    port.setsockopt(SOL_PACKET, PACKET_VNET_HDR, 1)
    port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
    port.bind((name, ETH_P_ALL))
    return port


def places_to_swap(swap, payload):
    if swap == "handles":
        first, second = payload.find(HANDLE), payload.rfind(HANDLE)
        return first < second and (len(payload) - first, len(payload) - second)
    size, *places = map(int, swap.split(","))
    return size <= len(payload) <= size + RECORD_OVERHEAD and places


def main(file, swap=None):
    ports = [open_port("port0.0"), open_port("port1.0")]
    print("ready", flush=True)
    while sys.stdin not in (ready := select.select([*ports, sys.stdin], [], [])[0]):
        for port in ready:
            frame, (_, protocol, kind, *_) = port.recvfrom(1 << 20)
            if kind == socket.PACKET_OUTGOING:
                continue
            frame = bytearray(frame)
            if protocol == 0x0800 and frame[IP_START + 9] == socket.IPPROTO_TCP:
                tcp = IP_START + 4 * (frame[IP_START] & 15)
                payload = bytes(frame[tcp + 4 * (frame[tcp + 12] >> 4) :])
                if swap and port is ports[1] and (places := places_to_swap(swap, payload)):
                    a, b = (slice(len(frame) - place, len(frame) - place + HANDLE_BYTES) for place in places)
                    frame[a], frame[b], swap = frame[b], frame[a], None
                    print(len(payload), *places, sep=",", flush=True)
                flow = bytes(frame[IP_START + 12 : IP_START + 20] + frame[tcp : tcp + 4])
                pickle.dump((flow, int.from_bytes(frame[tcp + 4 : tcp + 8], "big"), frame[tcp + 13], payload), file)
            ports[port is ports[0]].send(frame)


with open(sys.argv[1], "wb") as capture:
    main(capture, *sys.argv[2:])
