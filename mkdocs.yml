site_name: llm-data
site_description: Exact, padding-free data for reinforcement learning on language models.
strict: true
use_directory_urls: false # so that site/index.html opens with no server
hooks: [scripts/site_pages.py]
watch: [README.md, CHANGELOG.md, llm_data, envs, replay]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: blue grey
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: blue grey

extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., envs, replay]
          options:
            extensions: [unpack_typeddict]
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            signature_crossrefs: true
            line_length: 90

nav:
  - Home: index.md
  - coming-from.md
  - glossary.md
  - Tutorials:
      - Quickstart: tutorials/quickstart.md
      - The record: tutorials/record.md
      - GRPO: tutorials/grpo.md
      - An agent with tools: tutorials/tool_agent.md
      - Your own agent: tutorials/own_agent.md
      - A vision model: tutorials/images.md
      - PPO: tutorials/ppo.md
      - SFT and DPO: tutorials/sft_dpo.md
      - Distillation: tutorials/distillation.md
      - Crash and resume: tutorials/resume.md
      - Separate stages: tutorials/stages.md
      - vLLM and Ray: tutorials/vllm_ray.md
      - Auditing rollouts: tutorials/audit.md
      - Gating benchmarks: tutorials/gate.md
  - Manual:
      - record.md
      - scoring.md
      - backward.md
      - objectives.md
      - distillation.md
      - chat.md
      - images.md
      - environments.md
      - agents.md
      - collectors.md
      - policies.md
      - vllm.md
      - fsdp.md
      - cluster.md
      - replay.md
      - shards.md
      - files.md
      - data-sets.md
      - interop.md
      - audit.md
      - viewer.md
      - timing.md
      - gate.md
  - Reference:
      - install.md
      - changelog.md
      - limits.md
      - performance.md
      - format.md
      - API:
          - api.md
          - llm_data: api/llm_data.md
          - llm_data.files: api/llm_data.files.md
          - llm_data.interop: api/llm_data.interop.md
          - llm_envs: api/llm_envs.md
          - llm_envs.cluster: api/llm_envs.cluster.md
          - llm_envs.interop: api/llm_envs.interop.md
          - llm_envs.rewards: api/llm_envs.rewards.md
          - llm_envs.tasks: api/llm_envs.tasks.md
          - llm_envs.tools: api/llm_envs.tools.md
          - llm_replay: api/llm_replay.md
          - llm_replay.cluster: api/llm_replay.cluster.md
          - api/returned.md
      - internals.md
      - contributing.md
      - gpu.md
