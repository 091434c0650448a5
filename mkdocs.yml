site_name: slicenn
theme: readthedocs
nav:
  - Concepts: index.md
  - Guides:
      - regions.md
      - models.md
      - lora.md
      - tokens.md
      - vocabulary.md
      - gradients.md
      - recipes.md
      - trainers.md
      - serving.md
      - distributed.md
      - mlx.md
  - Reference:
      - api.md
      - files.md
      - performance.md
      - limits.md
      - side-effects.md
      - architecture.md
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions:
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_bases: false
            show_root_toc_entry: false
            show_source: false
            docstring_section_style: list
