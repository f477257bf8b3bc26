site_name: hubquant
site_description: Quantize a Hugging Face model, verify it, write its card and publish it.
strict: true

theme:
  name: material
  font: false  # The pages load nothing from other hosts.
  features: [navigation.sections, navigation.footer, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # This gives each heading the anchor that GitHub gives it, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Home: index.md
  - Quick start: quick-start.md
  - Guides:
      - guides/choose-a-size.md
      - guides/best-quality.md
      - guides/publish-a-release.md
      - guides/fine-tunes.md
      - guides/large-models.md
      - guides/run-a-mirror.md
      - guides/write-a-plugin.md
  - concepts.md
  - Reference:
      - reference/commands.md
      - reference/python.md
      - reference/plugin-api.md
      - reference/manifest.md
      - reference/converting.md
      - reference/methods.md
      - reference/sources.md
      - reference/recipes.md
      - reference/streaming.md
      - reference/ladders.md
      - reference/replacing.md
      - reference/mending.md
      - reference/mirror.md
      - reference/formats.md
      - reference/gguf.md
      - reference/ollama.md
      - reference/families.md
      - reference/family-notes.md
      - reference/derived.md
      - An example card: example-card/README.md
  - benchmarks.md
  - limits.md
  - troubleshooting.md
  - Development:
      - architecture.md
      - contributing.md
