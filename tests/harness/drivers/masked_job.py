"""A job whose ranks are threads, each a node. It reads requests and writes answers, pickled.

Each request gets a new communicator. It is a list of (type, operation, count, each rank's input), to which a scheme and
its parameter may be added. The answer has a list for each rank, of (status, message, output), up to its first failure.
An output starts as UNTOUCHED bytes.
"""

import ctypes
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_uint64

from harness.c_api import Library, memory_store
from harness.drivers.base import Failed

UNTOUCHED = b"\xee"


def run_rank(library, store, calls, rank):
    try:
        # The same name and creation number every time: nothing that the caller gives may decide the masks.
        comm = library.create(rank, len(calls[0][3]), name="job", host_id=f"node{rank}", store=store)
    except Failed as failure:
        return [(*failure.args[1:], None)]
    answers = []
    for kind, op, count, inputs, *masking in calls:
        if masking:
            library.call("comm_set_masking", comm, *masking)
        output = ctypes.create_string_buffer(UNTOUCHED * len(inputs[rank]), len(inputs[rank]))
        source = ctypes.create_string_buffer(inputs[rank])
        try:
            library.call("allreduce", comm, source, output, c_uint64(count), kind, op, None)
        except Failed as failure:
            answers.append((*failure.args[1:], output.raw))
            break
        answers.append((0, "", output.raw))
    library.functions.hushring_comm_destroy(comm)
    return answers


def main():
    library = Library()
    with ThreadPoolExecutor(16) as threads:
        while sys.stdin.buffer.peek():
            calls, store = pickle.load(sys.stdin.buffer), memory_store()
            ranks = [threads.submit(run_rank, library, store, calls, rank) for rank in range(len(calls[0][3]))]
            pickle.dump([rank.result() for rank in ranks], sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
