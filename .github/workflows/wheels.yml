name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix: # opkiln's own wheel is for one architecture too
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - id: oldest
        uses: actions/setup-python@v6
        with:
          python-version: "3.10"
          update-environment: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: ci/test-wheels
        env:
          SECOND_PYTHON: ${{ steps.oldest.outputs.python-path }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.runner }}
          path: dist/
          if-no-files-found: error
