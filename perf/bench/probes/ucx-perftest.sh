#!/usr/bin/env bash
# Usage: ucx-perftest.sh BYTES MESSAGES
# Prints ucx_perftest's line for a stream of tagged messages. As in `probe stream`, the two ends have a core each, on a
# private loopback under Reno. The caller chooses UCX's transport.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

unavailable() {
  echo "$1" >&2
  exit 77
}

if [[ $1 != --inside ]]; then
  command -v ucx_perftest >/dev/null || unavailable "needs UCX's ucx_perftest"
  apart=(unshare --net --pid --fork --kill-child)
  ((EUID == 0)) || apart+=(--map-root-user)
  "${apart[@]}" true 2>/dev/null || unavailable "making namespaces takes CAP_SYS_ADMIN or unprivileged user namespaces"
  exec "${apart[@]}" "$0" --inside "$@"
fi

read -r first second _ < <(python3 -Sc "import os; print(*sorted(os.sched_getaffinity(0)))")
[[ $second ]] || unavailable "needs 2 cores"
ip link set lo up
echo reno >/proc/sys/net/ipv4/tcp_congestion_control || true
port=13337
taskset -c "$second" ucx_perftest -p $port >/dev/null &
for _ in {1..500}; do
  [[ -z $(ss -Hltn "sport = $port") ]] || break
  sleep 0.01
done
taskset -c "$first" ucx_perftest 127.0.0.1 -p $port -t tag_bw -s "$2" -n "$3" -w 100 -O 8 -f -v | tail -1
