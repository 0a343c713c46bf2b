#!/usr/bin/env bash
# Run the benchmark gate against the commit that this change started from. Arguments go to pytest.
# That commit is $BASE if set; else the point where HEAD left the main branch; else, on the main branch
# itself, HEAD when the working tree has changes, and the parent commit when it has none.
set -euo pipefail
cd "$(dirname "$0")/.."

starting_point() {
    local head fork
    head=$(git rev-parse --verify --quiet HEAD) || { echo HEAD; return; }
    # The local branch may be stale, so it counts only where there is no remote one.
    fork=$(git merge-base HEAD origin/main 2>/dev/null || git merge-base HEAD main 2>/dev/null) || fork=$head
    if [[ $fork != "$head" ]]; then
        echo "$fork"
        return
    fi
    # A first commit has no parent. A shallow clone only hides it, and the gate says how to fetch it.
    if ! git diff --quiet HEAD || ! git cat-file commit HEAD | sed '/^$/q' | grep '^parent ' >/dev/null; then
        echo HEAD
    else
        echo HEAD~1
    fi
}

# To make, PYTHON is the interpreter that builds .venv, and it lacks the project's packages.
if [[ -x .venv/bin/python ]]; then PYTHON=.venv/bin/python; fi
# The timeout leaves room for torch.compile with a cold cache.
exec "${PYTHON:-python3}" -m pytest -p llm_gate.plugin benchmarks --benchmark-gate-timeout=300 \
    --benchmark-against="${BASE:-$(starting_point)}" "$@"
