# `make docs` builds the site. Its paths are the repository's, so one link works in both.
site_name: paceline
site_description: An LLM inference engine, and a harness that benchmarks it beside its competitors
hooks: [ci/docs/site_hooks.py]
watch: [README.md, CHANGELOG.md]
use_directory_urls: false
extra_css: [docs/site.css]

theme:
  name: material
  font: false  # It would fetch fonts from another host.
  icon: {logo: material/speedometer}
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins:
  - search:
      # Also splits at the punctuation of code, so that a key is found inside JSON or a call.
      separator: '[\s\-,:=/()\[\]"]+|\.(?!\d)'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

not_in_nav: /results/
nav:
  - Home: README.md
  - Guides:
      - docs/agents.md
      - docs/choose-deployment.md
      - docs/gate-ci.md
      - docs/from-vllm.md
  - Serving:
      - docs/serving.md
      - docs/tools.md
      - Embeddings, images and speech: docs/tasks.md
      - docs/python.md
      - docs/adapters.md
      - RL rollouts: docs/rl.md
      - docs/deploy.md
  - Models:
      - docs/models.md
      - docs/hybrid.md
      - docs/quantization.md
      - docs/loading.md
  - Speed:
      - docs/performance.md
      - docs/speculation.md
      - docs/scaling.md
      - KV offload and disaggregation: docs/kv-transfer.md
      - docs/tuning.md
      - docs/cpu.md
  - Benchmarking:
      - docs/suites.md
      - docs/engines.md
      - docs/sessions.md
      - docs/accuracy.md
      - docs/goal.md
      - docs/metrics.md
      - docs/reports.md
      - docs/load.md
      - docs/notebooks.md
      - docs/nightly.md
  - Reference:
      - docs/cli.md
      - docs/suite-keys.md
      - docs/python-reference.md
      - docs/vllm.md
      - docs/api.md
  - Project:
      - docs/contributing.md
      - docs/architecture.md
      - docs/release.md
      - CHANGELOG.md
