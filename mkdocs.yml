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
  - tutorial.md
  - guides.md
  - Using it:
      - optimize.md
      - files.md
      - cli.md
      - python.md
      - npu.md
      - examples.md
      - compare.md
  - Choosing a method:
      - Overview: methods/README.md
      - methods/residual-distillation.md
      - methods/dirac.md
      - methods/phase-out.md
      - methods/repvgg.md
      - methods/baselines.md
      - methods/resizing.md
      - methods/masking.md
  - Figures:
      - benchmarks.md
      - methods/results.md
  - Look-up:
      - reference.md
      - glossary.md
      - support.md
      - zoo.md
      - formats.md
      - method.md
      - architecture.md
