#!/usr/bin/env bash
# own-network.sh COMMAND...: runs it in a new network namespace, where it cannot use up the machine's ports, and sets
# OWN_NETWORK=1. Where no namespace can be made, it runs the command as it is.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

apart=(unshare --net)
((EUID == 0)) || apart+=(--map-root-user)
"${apart[@]}" ip link set lo up 2>/dev/null || exec "$@"
OWN_NETWORK=1 exec "${apart[@]}" sh -c 'ip link set lo up && exec "$@"' sh "$@"
