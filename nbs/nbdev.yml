project:
  output-dir: _docs

website:
  title: "stvqa"
  site-url: "/"
  description: "TranSTR and SAMNet: from raw video to a scored, explained answer"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
