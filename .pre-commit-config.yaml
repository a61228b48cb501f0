# The hooks run in the project's own .venv, so they are the checks that CI makes.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: tools/lint
        language: system
        types: [python]
        pass_filenames: false
