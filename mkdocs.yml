site_name: headwise
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
nav:
  - index.md
  - tutorial.md
  - Guides:
      - guides/grounding.md
      - guides/pairs.md
      - guides/toxicity.md
      - guides/circuits.md
      - guides/shipping.md
      - guides/papers.md
  - Figures:
      - results.md
      - benchmarks.md
  - Look-up:
      - library.md
      - commands.md
      - explorer.md
      - tuning.md
      - scoring.md
      - files.md
      - facts.md
      - counting.md
      - models.md
      - families.md
      - large-runs.md
      - formats.md
      - reference.md
      - glossary.md
  - architecture.md
