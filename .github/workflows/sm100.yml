name: SM100

# No pull_request trigger: this runs on a machine of ours, so only on code that a maintainer has pushed.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: sm100

jobs:
  gate:
    runs-on: [self-hosted, linux, sm100]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install
        run: |
          python3 -m venv .venv
          .venv/bin/pip install ".[test,cu13]"
          mkdir reports
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
          echo "DSA_INDEXER_CACHE_DIR=$RUNNER_TEMP/dsa_indexer" >> "$GITHUB_ENV"
      - name: Gate
        run: dsa-indexer check --require-arch sm_100 --sanitize --junit reports/gate.xml ${CAPTURES:+--captures "$CAPTURES"}
        env:
          CAPTURES: ${{ vars.DSA_INDEXER_CAPTURES }}
      - name: GPU tests
        run: python -m pytest -m gpu -n 8 --junitxml reports/tests.xml
      - name: Benchmark
        run: python -m scripts.benchmark --kernels ours ordered --json reports/benchmark.json ${BASELINE:+--compare "$BASELINE"}
        env:
          BASELINE: ${{ vars.DSA_INDEXER_BASELINE }}
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: reports
          path: reports
