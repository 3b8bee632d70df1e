site_name: jaxlinker
theme: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorials:
      - tutorial-compile.md
      - tutorial-pymc.md
      - tutorial-generation.md
      - tutorial-op.md
      - tutorial-torch-op.md
  - PyTensor and PyMC:
      - sampling.md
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
      - architecture.md
