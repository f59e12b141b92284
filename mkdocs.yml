site_name: reluode
site_description: Explicit, trained and certified controls for neural ODEs in JAX
use_directory_urls: false # The pages then open from the disk, without a server.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
watch: [reluode, README.md, CHANGELOG.md]

theme:
  name: material
  font: false # The default fonts would be fetched from another host.
  features: [content.code.copy, navigation.footer, navigation.indexes, search.highlight]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false, returns_named_value: false}
            filters: ["!^_", "^__call__$", "!^tree_", "!^(as_saved|require_sound)$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
            show_symbol_type_heading: true

nav:
  - Home: README.md
  - Tutorial:
      - tutorial/flows.md
      - tutorial/classifying.md
      - tutorial/training.md
      - tutorial/experiments.md
      - tutorial/parking.md
      - tutorial/five-fields.md
      - tutorial/densities.md
  - Controls:
      - controls.md
      - results.md
      - integrators.md
      - extending.md
  - Classifying and interpolating:
      - classification.md
      - constructions.md
      - robustness.md
  - Training:
      - training.md
      - sweeps.md
      - gradients.md
      - laboratory.md
      - regression.md
      - scikit-learn.md
  - Densities:
      - densities.md
      - likelihood.md
  - Geometric control:
      - brackets.md
      - rank-methods.md
      - systems.md
      - steering.md
      - five-fields.md
      - optimal-control.md
  - Running reluode:
      - cli.md
      - tables.md
      - figures.md
      - scale.md
      - gpu.md
  - API:
      - api.md
      - api/controls.md
      - api/models.md
      - api/constructions.md
      - api/certificates.md
      - api/training.md
      - api/gradients.md
      - api/densities.md
      - api/fields.md
      - api/brackets.md
      - api/steering.md
      - api/estimators.md
      - api/data.md
      - api/statistics.md
      - api/plot.md
      - api/extending.md
  - glossary.md
  - benchmarks.md
  - contributing.md
  - Changelog: CHANGELOG.md
