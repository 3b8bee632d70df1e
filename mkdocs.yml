site_name: jaxlinker
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # The source is read and never imported, so the build needs neither PyTensor nor PyTorch.
            allow_inspection: false
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
            docstring_section_style: list
            group_by_category: false
            members_order: source
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Tutorials:
      - tutorial-compile.md
      - tutorial-train.md
      - tutorial-pymc.md
      - tutorial-generation.md
      - tutorial-op.md
      - tutorial-torch-op.md
  - PyTensor and PyMC:
      - sampling.md
      - sample-options.md
      - gpu.md
      - stock-backend.md
      - supported-ops.md
      - random.md
      - sparse.md
      - special-functions.md
  - PyTorch:
      - pytorch.md
      - pytorch-coverage.md
  - Running:
      - sizes.md
      - explain.md
      - export.md
      - sharding.md
      - guarantees.md
      - performance.md
      - limits.md
  - Reference:
      - api.md
      - api-functions.md
      - api-native.md
      - api-lowerings.md
      - api-pytensor.md
      - api-torch.md
      - api-errors.md
      - architecture.md
