site_name: skipless
theme: readthedocs
extra_css: [manual.css]
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Quick start: index.md
  - Examples: examples.md
  - Choosing a method:
      - Overview: methods/README.md
      - methods/residual-distillation.md
      - methods/dirac.md
      - methods/phase-out.md
      - methods/repvgg.md
      - methods/kd.md
      - methods/lit.md
      - methods/tailor.md
      - methods/cut.md
      - methods/resizing.md
      - methods/masking.md
  - Using it:
      - cli.md
      - python.md
      - npu.md
      - compare.md
  - Figures:
      - benchmarks.md
      - methods/results.md
  - Reference:
      - support.md
      - zoo.md
      - formats.md
      - method.md
      - architecture.md
