"""OpenAI's HTTP API, as a thin translation to `Request` and from `Delta`."""
