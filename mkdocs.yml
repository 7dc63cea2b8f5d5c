site_name: jaxrl
site_description: Reinforcement learning as pure JAX functions.
site_dir: .build/site
use_directory_urls: false  # The pages then open from the disk too.
exclude_docs: /hooks/
hooks: [docs/hooks/pages.py]

# A folder stands for all the pages in it, so a new guide or method needs no line here.
nav:
  - Start:
      - index.md
      - install.md
      - quickstart.md
      - concepts.md
  - Guides: guides/
  - Methods: methods/
  - Reference: reference/
  - benchmarks.md
  - limitations.md
  - contributing.md
  - CHANGELOG.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # Otherwise every page would fetch fonts from Google.
  features: [content.code.copy, navigation.footer]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

extra_css: [style.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
