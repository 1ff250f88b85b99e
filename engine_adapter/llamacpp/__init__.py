"""All that is known about the server of llama.cpp."""
