name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run --no-stacks

  stacks:
    name: Inside vLLM, SGLang, Megatron and transformers
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: .ci/stacks

  compile:
    name: Every binary of ${{ matrix.arch }}, with the ${{ matrix.toolchain.name }} toolchain
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        arch: [sm_80, sm_86, sm_89, sm_90a, sm_100a, sm_103a, sm_107a, sm_110a, sm_120a, sm_121a]
        toolchain:
          - name: oldest
            install: '".[test,cu13]" nvidia-cutlass-dsl==4.8.0 apache-tvm-ffi==0.1.11'
          - name: newest
            install: '".[test]"'
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: pip install ${{ matrix.toolchain.install }}
      - run: python -m pytest tests/compile
        env:
          COMPILE_ALL: ${{ matrix.arch }}
