site_name: meshd
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  generate.py
  __pycache__/

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins: [search]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start here: index.md
  - Tutorial:
      - tutorial/script.md
      - tutorial/device-program.md
  - Guides:
      - guides/scripts.md
      - guides/slurm.md
      - guides/cluster.md
      - guides/recovery.md
      - guides/debugging.md
      - guides/simulator.md
      - guides/compiled.md
      - guides/pytorch.md
      - guides/jobs.md
      - guides/sweeps.md
      - guides/pipes.md
      - guides/operating.md
      - guides/troubleshooting.md
  - Shipped programs:
      - "fit: a network for a table": guides/fit.md
      - guides/rans.md
      - guides/ppo.md
      - guides/spike.md
  - Reference:
      - reference/commands.md
      - reference/programs.md
      - reference/python.md
      - reference/manifest.md
      - reference/control.md
      - reference/text-port.md
      - reference/performance.md
  - Design:
      - architecture.md
      - design/mailbox.md
