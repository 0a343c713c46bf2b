"""The llm-replay command. Each public module here but ``main`` is one of its subcommands."""
