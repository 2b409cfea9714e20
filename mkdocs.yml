site_name: anchorkit
site_description: The anchor engine for object detection in PyTorch.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            heading_level: 3
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Diagnose: [audit.md, eval.md, datasets.md]
  - Improve: [ultralytics.md, fit.md, tiles.md, oriented.md, patch.md, configs.md]
  - Train and ship: [train.md, models.md]
  - Build a detector: [build.md, families.md, conventions.md]
  - Look up: [glossary.md, reference.md, api.md, limits.md, benchmarks.md]
  - Inside: [architecture.md, backends.md, gpu.md]
