"""GGUF and safetensors files."""
