site_name: vlmtap
site_description: Internal features of vision-language models, at vLLM speed, on Ray
site_dir: build/site
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # Read the source, and never import torch, Ray or vLLM.
            extensions: [unpack_typeddict]
            heading_level: 2
            inherited_members: true
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_labels: false
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Glossary: glossary.md
  - How to:
      - how-to/install.md
      - how-to/taps.md
      - how-to/transformers-hooks.md
      - how-to/python.md
      - how-to/corpus.md
      - how-to/jobs.md
      - how-to/cluster.md
      - how-to/pipelines.md
      - how-to/features.md
      - how-to/stream.md
      - how-to/examples.md
      - how-to/questions.md
      - how-to/edits.md
      - how-to/circuits.md
      - how-to/documents.md
      - how-to/video.md
      - how-to/embeddings.md
      - how-to/pdf-search.md
      - how-to/scores.md
      - how-to/checkpoints.md
      - how-to/service.md
      - how-to/generation.md
      - how-to/deploy.md
      - verify.md
  - Reference:
      - reference/cli.md
      - reference/python.md
      - reference/http.md
      - reference/generation.md
      - reference/taps.md
      - reference/edits.md
      - reference/heads.md
      - reference/prompts.md
      - reference/corpora.md
      - reference/columns.md
      - reference/images.md
      - reference/documents.md
      - reference/video.md
      - reference/jobs.md
      - reference/pipelines.md
      - reference/store.md
      - reference/readers.md
      - reference/stream.md
      - reference/service.md
      - reference/models.md
      - reference/checkpoints.md
      - reference/embeddings.md
      - reference/scores.md
      - reference/engine.md
  - About:
      - architecture.md
      - speed.md
      - testing.md
      - extending.md
      - upgrading-vllm.md
