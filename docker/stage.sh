#!/usr/bin/env bash
# stage.sh BUILD PREFIX: installs a build, with the libraries that it needs and a base image may lack.
set -euo pipefail
build=$1 prefix=$2

cmake --install "$build" --prefix "$prefix" >/dev/null
lib=$(dirname "$(find "$prefix" -type f -name libnccl-net-hushring.so)")
carried=$lib/hushring-carried
mkdir -p "$carried"

# These two need only libc, and load into programs that have nothing to do with Hushring.
mapfile -t ours < <(find "$prefix/bin" "$lib" -maxdepth 1 -type f ! -name libnccl-env.so ! -name libhushring-guard.so)
ldd "${ours[@]}" | awk '$1 ~ /^lib(gcrypt|gpg-error|IPSec_MB)\.so/ { print $3 }' | sort -u | xargs cp -L -t "$carried"
for file in "${ours[@]}" "$carried"/*; do
  patchelf --add-rpath "\$ORIGIN/$(realpath --relative-to "$(dirname "$file")" "$carried")" "$file"
done
# NCCL finds the plugin through its link in hushring-nccl/, and the loader takes $ORIGIN from that path.
patchelf --add-rpath "\$ORIGIN/../${carried##*/}" "$lib/libnccl-net-hushring.so"

# Their licences travel with them.
for notice in /usr/share/doc/{libgcrypt20,libgpg-error0,libipsec-mb[0-9]}/copyright; do
  [[ ! -e $notice ]] || install -Dm644 "$notice" "$prefix/share/doc/hushring/${notice#/usr/share/doc/}"
done
