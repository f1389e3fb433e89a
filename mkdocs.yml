# The manual as a site: .venv/bin/mkdocs serve, or build.
site_name: gpulaunch
site_dir: build/site
strict: true
use_directory_urls: false  # So that the built pages also open with no server.
hooks: [scripts/site_hooks.py]
watch: [README.md, CONTRIBUTING.md]
theme:
  name: readthedocs
  highlightjs: false  # It would be loaded from another site.
extra_css: [site.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Start:
      - Home: index.md
      - tutorial.md
      - glossary.md
      - comparison.md
  - Running:
      - runs.md
      - job-files.md
      - sweeps.md
      - containers.md
      - data.md
      - diagnosis.md
      - machines.md
  - Preemption:
      - recovery.md
      - frameworks.md
      - checkpoints.md
      - training.md
  - Clouds:
      - costs.md
      - renting.md
      - aws.md
      - alibaba.md
      - trial.md
  - Unattended runs:
      - controller.md
      - controller-commands.md
      - roles.md
      - notifications.md
  - Other interfaces:
      - python.md
      - migrating.md
      - horovod.md
      - imagenet.md
      - schedules.md
  - Reference:
      - reference.md
      - commands.md
      - limits.md
      - performance.md
      - tested.md
  - Development:
      - contributing.md
      - architecture.md
