name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept this run as the new baseline
        type: boolean

permissions:
  contents: read

concurrency: nightly

jobs:
  benchmark:
    # Hosted runners differ from night to night. Name a machine of your own in the variable BENCH_RUNNER.
    runs-on: ${{ vars.BENCH_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make install
      - uses: actions/cache/restore@v4
        with:
          path: runs/history
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: history-
      - run: ci/nightly.sh ci/nightly.json runs/history runs/site
        env:
          BENCH: .venv/bin/bench
          ACCEPT: ${{ inputs.accept && '1' || '0' }}
          THRESHOLD: ${{ vars.BENCH_RUNNER && '3%' || '25%' }}
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() }}
        with:
          path: runs/history
          key: history-${{ github.run_id }}-${{ github.run_attempt }}
      - run: cat runs/site/summary.md >> "$GITHUB_STEP_SUMMARY"
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: report
          path: runs/site

  long-tests:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-nightly

  newest-dependencies:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make quick PINS=
