site_name: kgscore
site_dir: build/site
use_directory_urls: false # so that the site can be read from disk
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from a CDN

validation:
  unrecognized_links: warn
  anchors: warn

markdown_extensions: [tables, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true

nav:
  - Overview: index.md
  - tutorial.md
  - concepts.md
  - Guides:
      - porting.md
      - command-line.md
      - training.md
      - completion.md
      - relational.md
      - distributed.md
      - pykeen.md
      - pyg.md
      - graph4nlp.md
      - building.md
      - troubleshooting.md
  - API reference:
      - api.md
      - reference/ops.md
      - reference/answers.md
      - reference/decoders.md
      - reference/models.md
      - reference/step.md
      - reference/graphs.md
      - reference/runtime.md
      - reference/distributed.md
      - reference/workflow.md
      - reference/adapters.md
      - reference/options.md
  - File formats:
      - triple-files.md
      - model-file.md
  - Internals:
      - benchmarks.md
      - architecture.md
      - screening.md
      - cuda.md
