# Your files, through data.path; without it, the source of Python's standard library.
defaults:
  - base_text
