"""``AgentEnv``, and the endpoint that records existing agents through OpenAI's and Anthropic's APIs."""
