# pre-commit's settings for a project. It builds the environment for these hooks in its cache, outside the project.
repos:
  - repo: local
    hooks:
      - &hook
        id: check-ast
        name: check-ast
        entry: check-ast
        types: [python]
        language: python
        additional_dependencies: [pre-commit-hooks==5.0.0]
      - { <<: *hook, id: debug-statements, name: debug-statements, entry: debug-statement-hook }
      - { <<: *hook, id: check-toml, name: check-toml, entry: check-toml, types: [toml] }
