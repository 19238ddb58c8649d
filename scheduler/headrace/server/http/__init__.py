"""What is served over HTTP: OpenAI's and Anthropic's APIs, and apart from them the metrics."""
