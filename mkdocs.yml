# `make docs` builds the manual into site/. A broken link or anchor, or a page that `nav` lacks, fails the build.
site_name: marl_envs
strict: true
use_directory_urls: false
hooks: [docs/site_hooks.py]
watch: [README.md, CHANGELOG.md, tutorials]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # It would come from the network. Pygments colours the code instead.
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters]
          options:
            extensions: [docs/site_reference.py]
            filters:
              - "!^_(_|exports$|HOMES$)"
              # What one part of the core asks of another, on public classes.
              - "!^(blank|differences|implied|interval|is_info|level_of|lock_|nodes|rand_legal|ranges|shares|take_shared|valid)$"
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            merge_init_into_class: true
            docstring_section_style: list

nav:
  - Home: index.md
  - getting-started.md
  - recipes.md
  - Concepts:
      - data.md
      - episodes.md
  - Envs:
      - games.md
      - suites.md
      - torch-games.md
      - pettingzoo.md
      - vmas.md
      - compiling.md
      - writing-envs.md
      - transforms.md
  - Training:
      - runners.md
      - collectors.md
      - learning.md
      - training.md
      - experiments.md
      - baselines.md
      - resume.md
      - gpu.md
  - Reference:
      - cli.md
      - torchrl.md
      - performance.md
      - limits.md
      - reference.md
      - architecture.md
      - CHANGELOG.md
