site_name: slicenn
theme: readthedocs
nav:
  - Home: index.md
  - Guides:
      - layers.md
      - tokens.md
      - vocabulary.md
      - embeddings.md
      - trim.md
      - share.md
      - trainers.md
      - serving.md
      - gguf.md
      - distributed.md
      - mlx.md
  - Reference:
      - api.md
      - weights.md
      - gradients.md
      - models.md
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
            show_root_heading: true
            show_source: false
            docstring_section_style: list
