"""OpenAI's HTTP API over an engine. It needs the `serve` extra."""
