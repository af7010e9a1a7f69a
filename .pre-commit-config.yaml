# Through make, so that the tools are the versions that CI uses.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make format lint
        entry: make --silent format lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
