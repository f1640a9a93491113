#!/usr/bin/env bash
# Checks and measures Hushring on a real GPU, within ten minutes, and writes one report. It needs only bash and
# coreutils, since it also runs from the bundle. docs/guide/measuring.md describes the steps.
set -uo pipefail

usage() {
  cat <<'END'
usage: gpu-check [OPTION...]
  --output FOLDER  for report.md and the logs (./gpu-check-report)
  --nccl FOLDER    where libnccl.so.2 is (the bundle's if it has code for this GPU, else the machine's)
  --only PATTERN   just the steps whose names match this regular expression
  --build FOLDER   where the programs are (beside this script)
  --python PROGRAM one with PyTorch for CUDA, for the steps that train (python3)
  --dry-run        on softgpu, to see that the steps work; it reports no figures
END
}

refuse() {
  echo "gpu-check: $*" >&2
  exit 2
}

here=$(dirname "$(realpath "$0")")
root=$here output=gpu-check-report nccl='' only='' python=python3 dry=false
while (($#)); do
  case $1 in
    --output | --nccl | --only | --build | --python) (($# > 1)) || refuse "$1 needs a value" ;;&
    --output) output=$2 && shift ;;
    --nccl) nccl=$(realpath -m "$2") && shift ;;
    --only) only=$2 && shift ;;
    --build) root=$(realpath -m "$2") && shift ;;
    --python) python=$2 && shift ;;
    --dry-run) dry=true ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && exit 2 ;;
  esac
  shift
done

deadline=585 # seconds, which leaves time to end the last step
patience=1   # multiplies every limit
launcher=()
stalled='device engine has failed: stalled' # the watchdog's words, after which a job may hang

find_gpu() {
  if $dry; then
    [[ $root != *' '* ]] || refuse "softgpu cannot be preloaded from a path with a space"
    gpus=2 patience=8 architecture=compute_120
    card="none. This is a dry run on softgpu, which emulates a GPU on the CPU, so no figure is reported"
    launcher=("$root/tests/softgpu/softgpu" --strict --gpus "$gpus")
    return
  fi
  local listing visible name capability driver memory
  if ! listing=$(timeout 20 nvidia-smi --query-gpu=name,compute_cap,driver_version,memory.total --format=csv,noheader \
    2>/dev/null) || [[ -z $listing ]]; then
    refuse "nvidia-smi shows no GPU; --dry-run tries the steps on softgpu, without figures"
  fi
  [[ ${LD_PRELOAD-} != *softgpu* ]] || refuse "softgpu is preloaded; use --dry-run"
  gpus=$(wc -l <<<"$listing")
  # So that the card that is named is the one that is used.
  export CUDA_DEVICE_ORDER=PCI_BUS_ID
  if [[ -n ${CUDA_VISIBLE_DEVICES-} ]]; then
    IFS=, read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
    gpus=${#visible[@]}
    [[ ${visible[0]} == *[!0-9]* ]] || listing=$(tail -n "+$((visible[0] + 1))" <<<"$listing")
  fi
  IFS=, read -r name capability driver memory <<<"${listing//, /,}"
  architecture=sm_${capability%.*}0
  card="$name, $memory, compute capability $capability, driver $driver; GPUs: $gpus"
}

# Sets nccl_source, which stays empty if there is no NCCL.
find_libraries() {
  local folders=("$root/lib") folder
  [[ ! -d $root/carried ]] || folders+=("$root/carried")
  nccl_source=''
  if [[ -n $nccl ]]; then
    [[ -e $nccl/libnccl.so.2 ]] || refuse "there is no libnccl.so.2 in $nccl"
    folders+=("$nccl") nccl_source="from $nccl"
  elif grep -qsw "$architecture" "$root/nccl/architectures"; then
    folders+=("$root/nccl") nccl_source="the bundle's, pruned to $(<"$root/nccl/architectures")"
  else
    for folder in ${LD_LIBRARY_PATH:+${LD_LIBRARY_PATH//:/ }} /usr/lib/*-linux-gnu /usr/lib64 /usr/local/lib \
      {/usr/local,/opt/conda}/lib/python3*/*-packages/nvidia/nccl/lib; do
      [[ -e $folder/libnccl.so.2 ]] || continue
      mkdir -p "$work/nccl" && ln -s "$folder/libnccl.so.2" "$work/nccl"
      folders+=("$work/nccl") nccl_source="the machine's own, from $folder, as none for $architecture is at hand"
      break
    done
  fi
  LD_LIBRARY_PATH=$(IFS=: && echo "${folders[*]}")${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export LD_LIBRARY_PATH
  # The machine's C++ runtime is preferred, since ours needs a glibc as new as the one that it was built on.
  "$root/bin/hushring" --version &>/dev/null || LD_LIBRARY_PATH+=:$root/spare
  version=$("$root/bin/hushring" --version) || refuse "the programs in $root do not run on this machine"
}

declare -A counts=([passed]=0 [FAILED]=0 [skipped]=0)
table='' details=''

record() { # NAME VERDICT SECONDS NOTE
  counts[$2]=$((counts[$2] + 1))
  table+="| $1 | $2 | $3 | $4 |"$'\n'
  echo "$1: $2${4:+ ($4)}"
}

attach() { # TITLE TEXT
  details+=$'\n'"## $1"$'\n\n```\n'"$2"$'\n```\n'
}

# step NAME SECONDS JUDGE [VARIABLE=VALUE...] -- PROGRAM...
# JUDGE gets the name, the log and the status. It decides, and may set `note`.
step() {
  local name=$1 limit=$(($2 * patience)) judge=$3 variables=() start=$SECONDS note='' status
  local left=$((deadline * patience - SECONDS)) log=$output/$1.log
  [[ $name =~ $only ]] || return 0
  shift 3
  while [[ $1 != -- ]]; do variables+=("$1") && shift; done
  shift
  if [[ -n ${unmet-} ]]; then
    record "$name" skipped '' "$unmet"
    return
  fi
  if ((left < 3)); then
    record "$name" FAILED '' "not run: the ten minutes were spent"
    return
  fi
  ((limit <= left)) || limit=$left
  rm -f "$work"/*.stats
  : >"$log"
  timeout --kill-after=3 "$limit" env "${variables[@]}" "${launcher[@]}" "$@" &>"$log" </dev/null &
  running=$!
  while kill -0 "$running" 2>/dev/null && sleep 0.1; do
    if grep -qs "$stalled" "$log"; then kill "$running" 2>/dev/null; fi
  done
  wait "$running" 2>/dev/null
  status=$? running=''
  if "$judge" "$name" "$log" "$status"; then
    record "$name" passed $((SECONDS - start)) "$note"
  else
    ((status != 124 && status != 137)) || note="no end within $limit s"
    record "$name" FAILED $((SECONDS - start)) "${note:-status $status}"
    attach "$name failed" "$(grep -v 'NCCL INFO' "$log" | tail -n 25)"
  fi
  if $dry && [[ $judge == *figures ]]; then sed -i '1i Dry run on softgpu: these are not figures of a GPU.' "$log"; fi
}

tests_pass() {
  note=$(grep -om1 'PASSED.* [1-9][0-9]* tests\?' "$2" | cut -d' ' -f4-) && (($3 == 0))
}

figures() {
  (($3 == 0)) || return
  $dry || attach "$1" "$(<"$2")"
}

# One line for each object of the JSON.
json_figures() {
  (($3 == 0)) || return
  local flatten='s/ +/ /g; s/(\.[0-9]{2})[0-9]+/\1/g; s/ \},? |\[ |\],? /\n/g; s/[{}] ?//g'
  $dry || attach "$1" "$(tr -d '\n"' <"$2" | sed -E "$flatten")"
}

counted() { # COUNTER: whether any rank's is above zero
  grep -qsE "\"$1\": *[1-9]" "$work"/*.stats
}

total() { # PATTERN: the sum of those counters over all ranks
  local sum=0 number
  while read -r number; do ((sum += number)); done < <(grep -ohsE "\"($1)\": *[0-9]+" "$work"/*.stats | cut -d: -f2)
  echo "$sum"
}

on_device() {
  counted opened_bytes_device || { note="the device engine opened nothing" && return 1; }
  helped=$(total helper_bytes) moved=$(total '(sealed|opened)_bytes_device')
  ((helped == 0)) || note="the helper moved $helped of $moved bytes"
}

# A run that nothing disturbs must leave the helper under 1% of the bytes.
device_figures() {
  local helped moved
  figures "$@" && on_device && ((100 * helped < moved))
}

held_up() { grep -osm1 'held up [0-9]*' "$1" | cut -d' ' -f3; }

# On NCCL's sockets a scenario only has to end. Its log is then the yardstick for ours.
hazard_passes() {
  local helped moved ours sockets
  (($3 == 0)) || return
  [[ $1 != *-Socket ]] && ((nodes > 1)) || return 0
  on_device || return
  [[ $1 != *undisturbed* ]] || ((100 * helped < moved)) || return
  ours=$(held_up "$2") sockets=$(held_up "${2%-*}-Socket.log")
  [[ -n $ours ]] || return 0
  note="held up $ours streams, and NCCL's sockets ${sockets:-were not run}"
  [[ -n $sockets ]] && ((ours <= sockets))
}

# target NAME ENGINE BYTES COLUMN TENTHS: in that row of nccl-pair, the engine takes at most so many tenths of the time
# in clear.
target() {
  local ours stock hundredths verdict=passed
  [[ $1 =~ $only ]] || return 0
  read -ra ours < <(grep -sE "^ +$3 " "$output/pair-$2-engine.log")
  read -ra stock < <(grep -sE "^ +$3 " "$output/pair-in-clear.log")
  if $dry || [[ -z ${ours[$4]-} || -z ${stock[$4]-} ]]; then
    record "$1" skipped '' "needs the figures of pair-in-clear and pair-$2-engine"
    return
  fi
  hundredths=$((100 * 10#${ours[$4]/./} / 10#${stock[$4]/./}))
  ((10 * 10#${ours[$4]/./} <= $5 * 10#${stock[$4]/./})) || verdict=FAILED
  record "$1" "$verdict" '' "$(printf '%s us against %s us is %d.%02dx; the target is %d.%dx' "${ours[$4]}" \
    "${stock[$4]}" $((hundredths / 100)) $((hundredths % 100)) $(($5 / 10)) $(($5 % 10)))"
}

# kernel_target NAME WORDS: kernel-bench's verdict on the target that begins with these words.
kernel_target() {
  local verdict=passed pattern="what:${2// /}[^}]*gb_s:([0-9]+\.?[0-9]?)[^,]*,at_least:([0-9.]+),verdict:([a-zA-Z]+)"
  [[ $1 =~ $only ]] || return 0
  if $dry || [[ ! $(tr -d '\n" ' 2>/dev/null <"$output/kernel-speed.log") =~ $pattern ]]; then
    record "$1" skipped '' "needs the figures of kernel-speed"
    return
  fi
  [[ ${BASH_REMATCH[3]} == met ]] || verdict=FAILED
  record "$1" "$verdict" '' "${BASH_REMATCH[1]} GB/s; the target is ${BASH_REMATCH[2]}"
}

check_kernels() {
  # The published vectors do not travel in the bundle, and LostGpu makes the card fault on purpose.
  local tests=$root/tests/bin quick=() profile=$output/profile.json
  if $dry; then quick=(--quick) profile=$work/profile.json; fi
  step kernels 60 tests_pass -- "$tests/kernel_tests" --gtest_filter='-*Vectors*:LostGpu.*:*WasAskedFor'
  step kernels-table-ghash 30 tests_pass EXPECTED_GHASH=table -- "$tests/kernel_tests_table" \
    --gtest_filter='*Cipher*-*Vectors*:*ChaCha*'
  step helper 90 tests_pass -- "$tests/helper_test"
  step helper-speed 40 figures -- "$root/perf/helper-probe" "$root/lib/hushring-copy-helper" "${quick[@]}"
  step c-api 60 tests_pass -- "$tests/api_device_tests" --gtest_filter=-Staging.*
  step pending-worker 20 figures SOFTGPU_CROWDED=1 -- "$root/perf/helper-probe" --pending-worker
  step kernel-speed 60 json_figures -- "$root/perf/kernel-bench" "${quick[@]}"
  kernel_target target-each-way 'sealing and opening at once'
  kernel_target target-one-multiprocessor 'sealing on one multiprocessor'
  step tune 40 figures -- "$root/bin/hushring" tune --gpu 0 -o "$profile" "${quick[@]}"
}

check_transfers() {
  local perf=("$root/bin/hushring-perf" --nodes 2 -b 4K -e 16M -f 16 -n 5 -w 1) unmet=''
  if $dry; then perf=("$root/bin/hushring-perf" --nodes 2 -e 16K -n 1 -w 0); fi
  step device-buffers 40 device_figures -- "${perf[@]}" bandwidth --device
  [[ -n $nccl_source ]] || unmet="no NCCL: see --nccl"
  step nccl-host-engine 50 figures HUSHRING_ENGINE=host -- "${perf[@]}" nccl
  step nccl-device-engine 50 device_figures HUSHRING_ENGINE=device -- "${perf[@]}" nccl

  local pair=("$root/perf/nccl-pair") run=("$root/bin/hushring" run --)
  if $dry; then pair+=(4K); fi
  step pair-in-clear 30 figures NCCL_NET=Socket -- "${pair[@]}"
  step pair-host-engine 30 figures HUSHRING_ENGINE=host -- "${run[@]}" "${pair[@]}"
  step pair-host-14-threads 30 figures HUSHRING_ENGINE=host HUSHRING_THREADS=14 HUSHRING_SOCKETS=2 -- \
    "${run[@]}" "${pair[@]}"
  step pair-device-engine 30 device_figures -- "${run[@]}" "${pair[@]}"
  target target-launch device 64 3 25
  target target-64-bytes device 64 1 15
  target target-host-128-mib host $((128 << 20)) 1 10
}

# With the NCCL that PyTorch finds.
check_training() {
  local unmet='' train=("$root/bin/hushring" run -- "$python" "$here/ddp_pair.py")
  [[ ddp =~ $only || ddp-one-queue =~ $only ]] || return 0
  if $dry || ! timeout 60 "$python" -c 'import torch; assert torch.cuda.is_available()' &>/dev/null; then
    unmet="no PyTorch that runs on this GPU: see --python"
  fi
  step ddp 60 device_figures -- "${train[@]}"
  step ddp-one-queue 60 device_figures CUDA_DEVICE_MAX_CONNECTIONS=1 -- "${train[@]}"
}

check_escort() {
  local hazards=$root/tests/bin/hazards scenarios scenario nodes ranks unmet='' turn=0 protocols=(Simple LL)
  local protocol
  [[ -n $nccl_source ]] || unmet="no NCCL: see --nccl"
  if [[ -n $unmet ]] || ! scenarios=$("$hazards" --list); then
    step escort 10 figures -- "$hazards" --list
    return
  fi
  while read -r scenario nodes ranks; do
    protocol=${protocols[turn++ % 2]} unmet=''
    [[ ! $scenario =~ ^(send|broadcast|unshareable|ragged) ]] || protocol=Simple # under LL the host seals
    ((ranks <= gpus)) || unmet="needs $ranks GPUs"
    if [[ $scenario == overlapping_streams* ]]; then
      step "escort-$scenario-Socket" 25 hazard_passes NCCL_NET=Socket -- "$hazards" "$scenario"
    fi
    step "escort-$scenario-$protocol" 25 hazard_passes "HUSHRING_TIMEOUT=$((5 * patience))" \
      HUSHRING_POOL_BYTES=32M "NCCL_PROTO=$protocol" NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET -- \
      "$root/bin/hushring" run -- "$hazards" "$scenario"
  done <<<"$scenarios"
}

write_report() {
  local nccl_version
  nccl_version=$(grep -ohsm1 'NCCL version [^ ]*' "$output"/*.log | head -n 1)
  cat <<END
# gpu-check: ${counts[passed]} passed, ${counts[FAILED]} failed, ${counts[skipped]} skipped

- GPU: $card
- CPU: $(grep -m1 'model name' /proc/cpuinfo | cut -d: -f2- | cut -c2-), $(nproc) cores; Linux $(uname -r)
- NCCL: ${nccl_source:-none}${nccl_version:+; $nccl_version}
- $version; $SECONDS s in all; the nodes are processes on loopback
END
  ((gpus > 1)) || echo "- Two processes take turns on the one GPU, so the times of transfers include its switches."
  printf '\n| Step | Result | Seconds | Note |\n|---|---|---|---|\n%s%s' "$table" "$details"
}

find_gpu
work=$(mktemp -d) running=''
trap '[[ -z $running ]] || kill "$running"; rm -rf "$work"' EXIT
find_libraries
mkdir -p "$output" || refuse "cannot make $output"

unset "${!NCCL_@}" "${!HUSHRING_@}"
HUSHRING_KEY=$("$root/bin/hushring" keygen)
export HUSHRING_KEY HUSHRING_STATS_FILE=$work/%p.stats
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 NCCL_CONF_FILE=/dev/null

check_kernels
check_transfers
check_training
check_escort
[[ -n $table ]] || refuse "no step matches $only"
write_report >"$output/report.md"
echo "$(head -n 1 "$output/report.md" | cut -c3-). The report is $output/report.md"
((counts[FAILED] == 0))
