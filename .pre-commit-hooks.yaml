- id: headlong
  name: proofread with Headlong
  description: Corrects the grammar and spelling of documents, on this machine.
  entry: headlong edit
  language: python
  args: [HuggingFaceTB/SmolLM2-360M-Instruct, --write]
  files: (?i)\.(md|markdown|mdx|rst|tex|adoc|asciidoc|ipynb)$
  # One process loads the model once, and uses every core.
  require_serial: true
