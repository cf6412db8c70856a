project:
  output-dir: _docs

website:
  title: "longdoc_fastai"
  site-url: "/"
  description: "Classify long documents with a pretrained encoder, in fastai: every token, flat memory, any number of GPUs."
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
