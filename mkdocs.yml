site_name: feedline
site_description: A data loader for PyTorch, PaddlePaddle and JAX that tunes itself
site_dir: build/site
strict: true
use_directory_urls: false

# With strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]

extra_css: [style.css]

markdown_extensions:
  - admonition
  - tables
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 2
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: true
            show_source: false

nav:
  - Start: index.md
  - How it works: ideas.md
  - Guides:
      - Images: images.md
      - Language models: language-models.md
      - Tables: tables.md
      - Moving from torch: torch.md
      - Moving from Paddle: paddle.md
      - JAX: jax.md
      - Several GPUs: distributed.md
      - Checkpoints: checkpoints.md
      - My GPU is waiting: waiting.md
      - Caching samples: caching.md
      - Object storage and remote workers: storage.md
      - Errors and faults: troubleshooting.md
  - Reference:
      - Overview: reference/index.md
      - The loader: reference/loader.md
      - The torch drop-in: reference/torch.md
      - The Paddle drop-in: reference/paddle.md
      - The JAX loader: reference/jax.md
      - Datasets: reference/datasets.md
      - Images: reference/images.md
      - Text and tokens: reference/text.md
      - Tar shards: reference/tar.md
      - Tables: reference/tables.md
      - Samplers: reference/samplers.md
      - Storage and remote workers: reference/storage.md
      - Checkpoints: reference/checkpoints.md
      - The report: reference/report.md
      - Tuning: reference/tuning.md
      - Devices and systems: reference/systems.md
  - Project:
      - Benchmarks: benchmarks.md
      - Architecture: architecture.md
      - Contributing: contributing.md
