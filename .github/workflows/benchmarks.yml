name: Benchmarks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: benchmarks-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: true

jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The gate needs the commit that the change started from.
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Compare with the commit that the change started from
        env:
          # The first push of a branch and a forced push have no such commit, so the script picks one.
          BASE: >-
            ${{ github.event.pull_request.base.sha
            || (!github.event.created && !github.event.forced && github.event.before) || '' }}
          PYTEST_ADDOPTS: >-
            --benchmark-gate-markdown=${{ runner.temp }}/gate.md
            --benchmark-gate-json=${{ runner.temp }}/gate.json
        run: make bench
      - name: Write the table to the job summary
        if: ${{ !cancelled() }}
        run: |
          if [[ -f "$RUNNER_TEMP/gate.md" ]]; then
            cat "$RUNNER_TEMP/gate.md"
          else
            echo "The benchmark gate did not finish. See the log."
          fi >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: benchmark-gate
          path: ${{ runner.temp }}/gate.json
          if-no-files-found: ignore
