#!/usr/bin/env bash
# Usage: two-nodes.sh LINK RANKS_PER_NODE PROGRAM [ARGUMENT...]
# Runs an MPI job on two nodes, with its ranks in blocks. The nodes are network namespaces joined by a link. A number is its
# Gbit/s, which tbf holds it to, and one such as 50ms is its round trip. With 0 they share a private loopback, which suits
# one rank a node. Everything ends with this script.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

unavailable() {
  echo "$1" >&2
  exit 77
}

case $1 in
  --shell) # What mpirun takes for ssh.
    shift 2
    exec nsenter --target "$SECOND_NODE" --net --uts sh -c "$*"
    ;;
  --rank) # Each node has its own half of the cores.
    node=$((OMPI_COMM_WORLD_RANK / $2))
    shift 2
    half="import os; c = sorted(os.sched_getaffinity(0)); n = len(c) // 2; print(*c[$node * n :][:n] or c, sep=',')"
    HUSHRING_HOSTID=node$node exec taskset -c "$(python3 -Sc "$half")" "$@"
    ;;
  --inside) shift ;;
  *)
    command -v mpirun >/dev/null || unavailable "needs Open MPI's mpirun"
    apart=(unshare --net --uts --pid --fork --kill-child --mount-proc)
    ((EUID == 0)) || apart+=(--map-root-user)
    "${apart[@]}" true 2>/dev/null || unavailable "making namespaces takes CAP_SYS_ADMIN or unprivileged user namespaces"
    exec "${apart[@]}" "$0" --inside "$@"
    ;;
esac
link=$1 per_node=$2
shift 2

on() {
  local node=$1
  shift
  if ((node == 0)); then "$@"; else nsenter --target "$SECOND_NODE" --net --uts "$@"; fi
}

boot() {
  on "$1" hostname "node$1"
  on "$1" ip link set lo up
  on "$1" sh -c 'echo reno >/proc/sys/net/ipv4/tcp_congestion_control' || true # the findings say what took effect
}

make_slow_link() {
  ip link add bench0 type veth peer name bench0 netns "$SECOND_NODE" || return
  for node in 0 1; do
    # tbf would cut a packet that is longer than its burst into ones of 1,500 bytes. Carrying those takes a whole core at
    # 1 Gbit/s, and reorders them.
    on $node ip link set bench0 gso_max_size 49152 || return
    on $node tc qdisc add dev bench0 root tbf rate "${link}gbit" burst 64kb latency 50ms || return
  done
}

make_long_link() {
  python3 -S "$(dirname "$0")/delay_line.py" "${link%ms}" bench0 bench1 &
  until ip link show bench1 &>/dev/null; do
    kill -0 $! || return
    sleep 0.01
  done
  ip link set bench1 netns "$SECOND_NODE" name bench0 || return
  for node in 0 1; do on $node ip link set bench0 mtu 9000 txqueuelen 10000 || return; done
}

connect() {
  for node in 0 1; do
    on $node ip address add "192.0.2.$((node + 1))/30" dev bench0
    on $node ip link set bench0 up
  done
  # The kernel takes up to a second to mark a new link as running.
  for node in 0 1; do
    for _ in {1..300}; do
      [[ $(on $node ip link show bench0) != *"state "@(UP|UNKNOWN)* ]] || break
      sleep 0.01
    done
  done
}

session=$(mktemp -d)
trap 'rm -rf "$session"' EXIT
options=(--allow-run-as-root --bind-to none --mca pml ob1 --mca orte_tmpdir_base "$session")
boot 0
if [[ $link == 0 ]]; then
  interface=lo
  options+=(--host "localhost:$((2 * per_node))" --mca btl "self,tcp")
else
  interface=bench0
  unshare --net --uts sleep 3600 &
  export SECOND_NODE=$!
  while [[ /proc/$SECOND_NODE/ns/net -ef /proc/self/ns/net ]]; do sleep 0.01; done
  boot 1
  if [[ $link == *ms ]]; then
    make_long_link || unavailable "cannot make TUN devices"
  else
    make_slow_link || unavailable "this kernel offers no veth pair with a tbf queue"
  fi
  connect
  options+=(--host "192.0.2.1:$per_node,192.0.2.2:$per_node" --mca btl "self,vader,tcp" --mca plm_rsh_agent "$0 --shell")
fi
options+=(--mca btl_tcp_if_include "$interface" --mca oob_tcp_if_include "$interface")
# Hushring's waiting ranks always yield. MPI's do where they share cores, and otherwise spin, which is faster.
options+=(--mca mpi_yield_when_idle $((2 * per_node > $(nproc))))

address=192.0.2.1
[[ $link != 0 ]] || address=127.0.0.1
export NCCL_SOCKET_IFNAME="=$interface" HUSHRING_RENDEZVOUS=$address:29400
unset "${!SLURM_@}"
mpirun "${options[@]}" -x NCCL_SOCKET_IFNAME -x HUSHRING_RENDEZVOUS "$0" --rank "$per_node" "$@"
