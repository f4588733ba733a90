"""File input and output: atomic writes, the safetensors container, and YAML settings."""
