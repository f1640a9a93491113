#!/usr/bin/env bash
# In the guest: two ranks of the C API, with a device each and no setting of the transport, check an allreduce's
# results, and the devices' counters show that it crossed the cable. It starts no Python, which is slow there.
set -euo pipefail
cd "$(mktemp -d)"
"$BUILD_DIR/bin/hushring" keygen job.key 2>/dev/null
export HUSHRING_KEY_FILE=job.key HUSHRING_POOL_BYTES=16M HUSHRING_RENDEZVOUS=198.51.100.1:29500 WORLD_SIZE=2
export NCCL_SOCKET_IFNAME=front0 NCCL_CONF_FILE=/dev/null

ranks=()
for rank in 0 1; do
  RANK=$rank NCCL_HOSTID=node$rank NCCL_IB_HCA=rxe$rank HUSHRING_STATS_FILE=stats$rank \
    "$BUILD_DIR/bin/hushring-perf" allreduce -b 1K -e 1M -f 32 -n 1 -w 0 &
  ranks+=($!)
done
for rank in 0 1; do
  wait "${ranks[rank]}"
  grep -Eq '"transport": ?"verbs"' "stats$rank"
  counters=/sys/class/infiniband/rxe$rank/ports/1/hw_counters
  echo "rxe$rank sent $(<$counters/sent_pkts) packets"
  (($(<$counters/sent_pkts) > 256 && $(<$counters/send_rnr_err) == 0)) # 1 MiB, in packets of 4 KiB
done
