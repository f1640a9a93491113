import pytest

pytest.register_assert_rewrite("node", "peer")

from node import KEY, OTHER_KEY, Node, encoded  # noqa: E402


@pytest.fixture
def start(tmp_path):
    """Starts nodes. Whatever a test does to them, they must not crash or log a key."""
    nodes = []

    def start_node(**options):
        nodes.append(Node(tmp_path / f"node{len(nodes)}", **options))
        return nodes[-1]

    yield start_node
    statuses = [node.process.poll() for node in nodes if not node.doomed]
    for node in nodes:
        node.kill()
        print(f"{node.log_file}:\n{node.log()}")  # pytest shows this after a failure
    assert not any(statuses)
    for key in (KEY, OTHER_KEY):
        assert not any(node.lines(encoded(key)[:8]) or node.lines(key[:6].hex()) for node in nodes)
