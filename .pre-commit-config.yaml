# The hooks run the tools in .venv (`scripts/install dev`), so they match CI's versions.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: gnnspec-fmt
        name: gnnspec fmt
        entry: .venv/bin/gnnspec fmt
        language: system
        files: \.gnn$
        exclude: ^tests/
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^gnnspec/.*\.py$
        pass_filenames: false
