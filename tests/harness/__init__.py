"""What the Python tests share. Test folders import from here and never from each other.

- paths, environment, keys, transports: where the build is, and what a process under test is given.
- processes, waiting, namespaces: starting processes, polling, and hosts in network namespaces.
- abi, c_api: NCCL's plugin tables and hushring.h, through ctypes.
- drivers/: programs that load the product and make the calls that a test asks for. A node.Node is one such process.
- job, nccl_job, hazard_job, collnet: several ranks that run together.
- protocol/: an independent implementation of the wire protocol.
- native/: C and C++ fixtures, and libraries to preload.
"""
