"""All that is known about SGLang."""
