"""The architectures of pretrained models that `interop` loads."""
