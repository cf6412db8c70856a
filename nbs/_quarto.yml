project:
  type: website
  output-dir: _docs

format:
  html:
    theme:
      light: cosmo
      dark: darkly
    css: styles.css
    toc: true
    code-overflow: wrap
    grid:
      body-width: 920px

website:
  title: longdoc_fastai
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 2

metadata-files: [sidebar.yml]
