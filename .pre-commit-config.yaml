# The quick half of .ci/run, with the same versions of the tools. Install it with: scripts/run pre-commit install
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: scripts/run ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: scripts/run ruff format
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: scripts/run mypy
        language: system
        files: ^tuner/.*\.py$
        pass_filenames: false
      - id: lint-imports
        name: import-linter
        entry: scripts/run lint-imports
        language: system
        files: ^(tuner/.*\.py|pyproject\.toml)$
        pass_filenames: false
