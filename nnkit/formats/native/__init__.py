"""nnkit's own model files: a safetensors container, with a reader and a writer for each kind."""
