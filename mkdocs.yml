site_name: Stackwise
theme: readthedocs
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_doctests.py]
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            members_order: alphabetical
            # Annotations say what is returned, and an argument that is plain has no entry.
            docstring_options: { warnings: false }
nav:
  - index.md
  - Manual:
      - layers.md
      - models.md
      - training.md
      - configs.md
      - own-data.md
      - files.md
      - data.md
      - pretrained.md
      - chat.md
      - inspecting.md
      - methods.md
      - extending.md
      - checkpoints.md
      - distributed.md
      - backends.md
      - migrating-from-trax.md
  - Background:
      - performance.md
      - results.md
      - architecture.md
  - Reference:
      - api/layers.md
      - api/models.md
      - api/optimizers.md
      - api/data.md
      - api/supervised.md
      - api/trained.md
      - api/distributed.md
      - api/interop.md
      - api/inspection.md
      - api/fastmath.md
      - api/config.md
      - api/shapes.md
      - api/errors.md
