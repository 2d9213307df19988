site_name: jconv
theme: readthedocs
nav:
  - index.md
  - convolution.md
  - patches.md
  - streaming.md
  - quantization.md
  - adapters.md
  - porting.md
  - algorithms.md
  - benchmarks.md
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
