# The manual as a site. `./dev docs` builds it, and `./dev docs serve` shows it as you edit.
site_name: pyobjpreserve
site_description: Safe lifetimes and threads for Python bindings of C libraries
site_dir: build/site
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/
watch: [README.md, CHANGELOG.md, website]
hooks: [website/pages.py]

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
extra_css: [site.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [website/docstrings.py]
            allow_inspection: false # read the stubs: a checkout has extensions for several Pythons
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 1
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_attribute_values: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - Compared with other tools: comparison.md
  - Audit a binding:
      - The audit: audit.md
      - Finding leaks and races: debugging.md
  - Bind a library:
      - Declared calls: bind.md
      - Handles: handles.md
      - Porting a binding: porting.md
  - Write a C extension:
      - Tutorial: tutorial.md
      - Objects and fields: runtime.md
      - The C API: c-api.md
  - Write a layer:
      - Tensors: tensors.md
      - Custom layers: pylayer.md
      - Threads: threads.md
      - Distributed: distributed.md
      - Guards: guards.md
  - Reference:
      - Contents: reference.md
      - pyobjpreserve: reference/pyobjpreserve.md
      - bind: reference/pyobjpreserve.bind.md
      - userdata: reference/pyobjpreserve.userdata.md
      - ffi: reference/pyobjpreserve.ffi.md
      - testing: reference/pyobjpreserve.testing.md
      - debug: reference/pyobjpreserve.debug.md
      - tensor: reference/pyobjpreserve.tensor.md
      - distributed: reference/pyobjpreserve.distributed.md
      - guards: reference/pyobjpreserve.guards.md
      - pyobjpreserve.h: reference/pyobjpreserve.h.md
  - How it works:
      - Protocol and guarantees: protocol.md
      - Benchmarks: benchmarks.md
      - Verification: verification.md
      - Platforms: platforms.md
      - Architecture: architecture.md
      - Changelog: changelog.md
