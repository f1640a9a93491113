#!/usr/bin/env bash
# lint.sh [--format] [PATH...]: runs every linter on the project's files, or those under PATH. With --format it
# rewrites their layout instead. clang-tidy reads the compile commands in build/.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PWD/.deps/venv/bin:$PATH

format=false
if [[ ${1-} == --format ]]; then
  format=true
  shift
fi
paths=("$@")

# on PATTERN COMMAND...: runs the command on the files whose names match, if there are any.
on() {
  git ls-files -z --cached --others --exclude-standard -- "${paths[@]}" | { grep -zP "$1" || true; } | xargs -0r "${@:2}"
}

if $format; then
  on '\.(c|cc|cu|cuh|h|hpp)$' clang-format -i
  on '\.py$' ruff format --quiet
  exit
fi

on '\.(c|cc|cu|cuh|h|hpp)$' clang-format --dry-run --Werror
python scripts/check_layers.py
on '\.sh$|^\.ci/run$' shellcheck
on '^docker/compose\.yaml$' check-jsonschema --quiet --builtin-schema vendor.compose-spec
on '^\.github/workflows/' check-jsonschema --quiet --builtin-schema vendor.github-workflows
on '\.py$' ruff format --quiet --check
on '\.py$' ruff check --quiet
on '^(?!tests/).*\.py$' mypy
# Clang cannot read GCC's precompiled headers, and finds deprecated calls inside libstdc++ 12. GCC checks ours.
on '^(?!tests/(softgpu|sanitize)/).*\.(c|cc)$' -n1 -P"$(nproc)" clang-tidy -p build --quiet \
  --extra-arg=-Wno-ignored-gch --extra-arg=-Wno-deprecated-declarations
echo "lint: clean"
