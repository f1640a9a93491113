# Two nodes on one machine run a checked, encrypted allreduce on host buffers. No GPU is needed.
#
#   docker compose -f docker/compose.yaml build
#   (umask 077 && docker run --rm hushring-runtime hushring keygen >docker/job.key)
#   docker compose -f docker/compose.yaml up
x-node: &node
  image: hushring-runtime
  command: [hushring-perf, allreduce, -b, 1K, -e, 16M, -f, "4"]
  secrets: [job_key]

x-environment: &environment
  WORLD_SIZE: "2"
  HUSHRING_RENDEZVOUS: node0:29400
  HUSHRING_KEY_FILE: /run/secrets/job_key
  NCCL_SOCKET_IFNAME: eth0

services:
  node0:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile, target: runtime}
    environment: {<<: *environment, RANK: "0", HUSHRING_HOSTID: node0}
  node1:
    <<: *node
    depends_on: [node0]
    environment: {<<: *environment, RANK: "1", HUSHRING_HOSTID: node1}

secrets:
  job_key:
    file: job.key
