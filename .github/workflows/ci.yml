name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        flags: ["", --features train, --no-default-features --features cli]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: cargo test ${{ matrix.flags }}

  check:
    strategy:
      fail-fast: false
      matrix:
        features: ["", cli, burn, cuda, "cuda,fusion", rocm, vulkan, "vulkan,fusion", metal, wgpu]
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: cargo clippy --no-default-features --features "${{ matrix.features }}" -- -D warnings
        env:
          DOCS_RS: 1

  everything:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo --preserve-env env "PATH=$PATH" "HOME=$HOME" .ci/run
