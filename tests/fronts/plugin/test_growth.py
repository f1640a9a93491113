"""More connections than the pool admits at first, and than the GPU has slots for keys."""

import pytest

from harness import transports

CONNECTIONS = 40  # a pool of 1M has 7 reserved staging slots, and comes with 30 key slots


@pytest.mark.parametrize(
    "transport, engine",
    [("tcp", "host"), ("tcp", "device"), ("verbs", "device"), ("ucx", "device"), ("plugin", "host")],
)
def test_every_connection_carries_its_messages(start, transport, engine):
    variables = {"HUSHRING_POOL_BYTES": "1M"} | transports.variables(transport)
    variables |= transports.gpu_direct() if transport == "verbs" else {}
    sender, receiver = (start(driver="transport", engine=engine, **variables) for _ in range(2))
    handles, listeners = zip(*receiver.listen_many(CONNECTIONS), strict=True)
    accepted = receiver.begin("accept_many", listeners)
    sending, receiving = sender.connect_many(handles), accepted.result()
    for chosen, sizes in ((slice(None), [100]), (slice(None), [1]), (slice(-2, None), [70_000])):
        received = receiver.begin("stream", False, receiving[chosen], sizes)
        sender.stream(True, sending[chosen], sizes)
        received.result()
    assert sender.stats()[f"sealed_bytes_{engine}"] == 101 * CONNECTIONS + 140_000
    assert not sender.lines("WARN") and not receiver.lines("WARN")
