name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # The tests' network namespaces need a user namespace, which Ubuntu restricts.
      - run: sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0
      - run: bash .ci/run

  core:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.10", "3.14"]
        include:
          - python: "3.10"
            numpy: numpy==1.24.*
          - python: "3.14"
            numpy: numpy
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # On Windows, a venv's python.exe is only a launcher, which workers have to do without.
      - shell: bash
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          echo "$RUNNER_TEMP/venv/${{ runner.os == 'Windows' && 'Scripts' || 'bin' }}" >> "$GITHUB_PATH"
      - run: python -c "import sys; assert sys.prefix != sys.base_prefix"
      - run: python -m pip install . "${{ matrix.numpy }}" hypothesis pytest pytest-timeout
      # -I leaves the checkout off the path, so this is the installed package.
      - run: python -I -c "import feedline; assert len(list(feedline.DataLoader(range(99), 8, num_workers=2))) == 13"
      - run: python -m pytest "@tests/core.txt"
