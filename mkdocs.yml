site_name: jconv
theme: readthedocs
nav:
  - index.md
  - walkthrough.md
  - adapters.md
  - convolution.md
  - pooling.md
  - resampling.md
  - patches.md
  - streaming.md
  - quantization.md
  - scipy.md
  - porting.md
  - jax.md
  - algorithms.md
  - systems.md
  - benchmarks.md
  - glossary.md
  - reference.md
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_submodules: false
