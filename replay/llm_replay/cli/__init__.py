"""The llm-replay command. A subcommand is a module with ``add_arguments(parser)`` and ``run(args)``."""
