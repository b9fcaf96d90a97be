site_name: Wick
site_dir: build/site
strict: true
use_directory_urls: false
theme: readthedocs
hooks: [scripts/manual.py]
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
