name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  tag:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v4
      - run: python3 ci/check_tag.py "$GITHUB_REF_NAME"

  test:
    needs: tag
    uses: ./.github/workflows/test.yml

  wheel:
    needs: tag
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # pip clones this checkout
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip wheel --no-deps --wheel-dir dist .
      - run: python ci/check_wheel_size.py dist
      - run: ci/check_install.sh dist/*.whl
      - run: ci/check_install.sh git
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl

  image:
    needs: tag
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      IMAGE: paceline:${{ github.ref_name }}
    steps:
      - uses: actions/checkout@v4
      - run: docker build -f ci/Dockerfile -t "$IMAGE" .
      - run: ci/check_image.sh "$IMAGE"
      - run: docker save "$IMAGE" | gzip --fast > image.tar.gz
        shell: bash  # for pipefail
      - uses: actions/upload-artifact@v4
        with:
          name: image
          path: image.tar.gz
          compression-level: 0

  site:
    needs: tag
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make docs
      - run: .venv/bin/python -m ci.docs --check
      - uses: actions/upload-artifact@v4
        with:
          name: site
          path: site
