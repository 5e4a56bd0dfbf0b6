project:
  type: website

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      body-width: 1000px
      margin-width: 200px
    html-math-method: mathml
    filters: [source_links.lua]

website:
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1
  page-navigation: true

metadata-files: [nbdev.yml, sidebar.yml]
