"""NVIDIA's management library, used only from a disposable child process: any call can block for good."""
