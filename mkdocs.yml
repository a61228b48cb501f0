# `mkdocs build --strict` writes the manual to build/site. It reads the docstrings without importing tfpar.
site_name: tfpar
site_description: Distributed training for Keras 3, with the result of one device
site_dir: build/site
use_directory_urls: false  # so that the pages also open straight from the disk

theme:
  name: material
  font: false  # the theme's own fonts would be loaded from Google
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_style: google
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - quick-tour.md
  - Guides:
      - Getting started:
          - guides/install.md
          - guides/moving-over.md
          - guides/recipes.md
          - guides/language-models.md
      - Training:
          - guides/keras.md
          - guides/custom-loops.md
          - guides/data.md
          - guides/tables.md
          - guides/workers.md
          - guides/checkpoints.md
          - guides/sweeps.md
          - guides/trackers.md
      - Running jobs:
          - guides/gpus.md
          - guides/clusters.md
          - guides/ports.md
          - guides/notebooks.md
          - guides/ray.md
          - guides/storage.md
          - guides/checking.md
      - Speed and memory:
          - guides/profiling.md
          - guides/speed.md
          - guides/communication.md
          - guides/memory.md
          - guides/large-models.md
          - guides/planning.md
  - Reference:
      - Python:
          - reference/training.md
          - reference/models.md
          - reference/data.md
          - reference/jobs.md
          - reference/diagnostics.md
          - reference/errors.md
      - Commands and formats:
          - reference/command-line.md
          - reference/environment.md
          - reference/checkpoint-format.md
          - reference/json.md
      - Guarantees and measurements:
          - reference/exactness.md
          - reference/resuming.md
          - reference/tested.md
          - reference/benchmarks.md
  - Contributing:
      - contributing/architecture.md
      - contributing/passes.md
      - contributing/rules.md
      - contributing/debugging.md
      - contributing/rewrites.md
      - contributing/kernels.md
      - contributing/gpu-ops.md
      - contributing/stand-in-gpu.md
      - contributing/gpu-replay.md
      - contributing/measuring.md
