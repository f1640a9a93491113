#!/busybox sh
# shellcheck shell=dash
# The first process of machine.py's guest. It leaves:
#   rxe0 on roce0 (192.0.2.10) and rxe1 on roce1 (192.0.2.11), joined by a cable. Soft-RoCE works only in the first
#     network namespace, so both ends are there. What a device sends to itself does not cross the cable.
#   front0 (198.51.100.1), for TCP, which stays up whatever a test does to the cable.
set -eu
/busybox mkdir /bin /proc /files /changes /new
/busybox mount -t proc proc /proc
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done

mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 files /files
mount -t tmpfs tmpfs /changes
mkdir /changes/files /changes/work
mount -t overlay -o lowerdir=/files,upperdir=/changes/files,workdir=/changes/work overlay /new
for each in proc:proc sysfs:sys devtmpfs:dev; do mount -t "${each%:*}" none "/new/${each#*:}"; done
mkdir /new/dev/shm
mount -t tmpfs tmpfs /new/dev/shm
ln -s /proc/self/fd /new/dev/fd

hostname guest
echo '127.0.0.1 localhost guest' >/new/etc/hosts
echo 1 >/proc/sys/net/ipv4/conf/all/accept_local # each end of the cable hears an address of its own machine
echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
in_new() { /busybox chroot /new /usr/bin/env "$@"; } # through env, or BusyBox would run its own ip
in_new ip -batch - <<'END'
link set lo up
link add roce0 mtu 4200 up type veth peer name roce1 mtu 4200
link set roce1 up
link add front0 up type veth peer name front1
link set front1 up
address add 192.0.2.10/24 dev roce0
address add 192.0.2.11/24 dev roce1
address add 198.51.100.1/24 dev front0
END
for n in 0 1; do in_new rdma link add "rxe$n" type rxe netdev "roce$n"; done

ulimit -l unlimited
# The first port is the output, and the second the status.
exec /busybox switch_root /new /bin/sh -c "
  ($(/busybox cat /command) </dev/null 2>&1; echo \$? >\$(echo /dev/vport*p2)) | cat >\$(echo /dev/vport*p1)
  echo o >/proc/sysrq-trigger
  sleep 60"
