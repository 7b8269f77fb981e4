site_name: Driftway
site_description: Durable Python workflows whose code can change while they run.
docs_dir: build/manual
site_dir: build/site

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [runtime, routing, worker]
          options:
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

# scripts/stage_docs.py supplies index.md, changelog.md, contributing.md and the pages under api/.
nav:
  - Start:
      - Overview: index.md
      - getting-started.md
      - glossary.md
      - porting.md
      - celery.md
  - Workflows:
      - workflows.md
      - determinism.md
      - messages.md
      - cancellation.md
      - streams.md
      - services.md
      - agents.md
      - payloads.md
      - large-payloads.md
      - versioning.md
      - testing.md
  - Activities:
      - activities.md
      - tasks.md
      - process-activities.md
      - outside.md
      - flow-control.md
      - priority.md
  - Applications:
      - clients.md
      - http-api.md
      - schedules.md
      - search.md
      - transactions.md
      - django.md
      - sqlalchemy.md
      - fastapi.md
      - encryption.md
      - interceptors.md
  - Release:
      - releases.md
      - look-ahead.md
      - lock.md
      - rollouts.md
  - Operate:
      - workers.md
      - deploy.md
      - connections.md
      - operations.md
      - console.md
      - debugging.md
      - fixing.md
      - runbook.md
  - Reference:
      - cli.md
      - reference.md
      - Python API:
          - api/driftway.workflow.md
          - api/driftway.client.md
          - api/driftway.worker.md
          - api/driftway.testing.md
          - api/driftway.release.md
          - api/driftway.extras.encryption.md
          - api/driftway.extras.pydantic_ai.md
          - api/driftway.extras.tracing.md
      - guarantees.md
      - performance.md
      - architecture.md
      - changelog.md
      - contributing.md
