"""OpenAI's HTTP API over runtime/serving/. It needs the `serve` extra."""
