"""All that is known about vLLM."""
