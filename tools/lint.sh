#!/usr/bin/env bash
# Checks the formatting and runs the linters. Any warning is an error.
set -euo pipefail
cd "$(dirname "$0")/.."

tools/setup/install-deps.sh --lint
files() { git ls-files --cached --others --exclude-standard "$@"; }

files '*.cpp' '*.h' '*.cu' | xargs clang-format --dry-run --Werror
files '*.sh' '*.bash' .ci/run | xargs shellcheck
files '*.py' | xargs .deps/lint/bin/ruff check --quiet
files '*.py' | xargs .deps/lint/bin/ruff format --check --quiet
{ files '*.py' ':!tests'; files 'tests/support/*_job.py'; } |
  xargs .deps/lint/bin/mypy --strict --ignore-missing-imports --no-error-summary

tools/error-list.py --check

# Earlier versions take three times as long, since they also examine the system's headers. The
# longest units go first, so that none is left to run alone at the end.
cmake --preset release -B build/lint --log-level=WARNING >/dev/null
jq -r 'map(.file | select(test("\\.c(pp|xx)$"))) | unique | sort_by(contains("/Unity/") | not)[]' \
  build/lint/compile_commands.json |
  xargs -d '\n' -P "$(nproc)" -n 1 clang-tidy-22 -p build/lint --quiet 2> >(grep -v ' generated\.$' >&2)
echo "Lint passed"
