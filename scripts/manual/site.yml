# Zensical configuration. build_site.py appends the navigation, built from docs/index.md.
site_name: multibox
extra_css: [site.css]
extra:
  generator: false
theme:
  font: false  # use system fonts, so the site makes no third-party requests
  icon:
    logo: lucide/scan-search
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: lucide/sun, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: lucide/moon, name: Switch to light}
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
validation:
  invalid_links: true
  invalid_link_anchors: true
