site_name: TileLang
site_dir: build/site
strict: true
use_directory_urls: false # so that the site opens from a folder, with no server
theme:
  name: readthedocs
  highlightjs: false # it would be fetched by each reader, so code is coloured while building
markdown_extensions:
  - codehilite:
      guess_lang: false
      noclasses: true
hooks:
  - docs/site/links.py
extra_css:
  - site/tables.css
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: index.md
  - Writing kernels:
      - tutorial.md
      - language.md
      - runtime.md
      - porting.md
      - tuning.md
      - performance.md
  - Using them:
      - pytorch.md
      - shipping.md
      - command-line.md
  - When something is wrong:
      - troubleshooting.md
      - debugging.md
      - simulator.md
  - Targets:
      - NVIDIA: targets/cuda.md
      - AMD: targets/hip.md
      - Ascend: targets/ascend.md
      - Apple: targets/metal.md
      - CPU: targets/cpu.md
  - Extending the compiler:
      - plugins.md
      - conformance.md
      - architecture.md
