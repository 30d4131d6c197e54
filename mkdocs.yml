site_name: jaxreg
site_description: Linear, ridge, logistic and Poisson regression in JAX
theme: readthedocs
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Quick start: index.md
  - Using it:
      - fitting.md
      - selection.md
      - inference.md
      - diagnostics.md
      - transformations.md
      - families.md
      - scale.md
  - Interfaces:
      - formulas.md
      - sklearn.md
      - command-line.md
      - saving.md
      - migrating.md
  - Background:
      - mathematics.md
      - experiments.md
      - accuracy.md
      - benchmarks.md
      - architecture.md
  - reference.md
markdown_extensions:
  - pymdownx.superfences
  - toc:
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            inherited_members: true
            heading_level: 3
            filters: ["!^_"]
