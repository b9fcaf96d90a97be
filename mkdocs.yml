site_name: Wick
site_dir: build/site
strict: true
use_directory_urls: false
theme: readthedocs
hooks: [scripts/manual.py]
nav:
  - Start: index.md
  - Speed up inference:
      - torch.compile: compile.md
      - Reduced precision: precision.md
      - GPUs: cuda.md
  - Train:
      - The device: device.md
      - Replaying steps: replay.md
      - Libraries: libraries.md
  - Deploy: export.md
  - Generate: generation.md
  - Shard: sharding.md
  - Migrate: migration.md
  - Find problems: debugging.md
  - Reference:
      - Python: reference.md
      - C: c-reference.md
      - Settings: settings.md
      - Operators: operators.md
      - Operator coverage: coverage.md
      - Numerics: numerics.md
      - Limits: limits.md
      - Patches: patches.md
      - Results: results.md
      - Changelog: changelog.md
  - Internals:
      - Architecture: architecture.md
      - Kernels: internals/kernels.md
      - Fused loops: internals/loops.md
      - Threads: internals/threads.md
      - The CUDA target: internals/cuda.md
      - Partitioning: internals/partitioning.md
      - File format: internals/format.md
      - Contributing: contributing.md
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_signature_annotations: true
            filters: ["!^_"]
