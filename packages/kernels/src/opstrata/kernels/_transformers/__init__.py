"""Put the catalogue's ops into a Hugging Face model. Nothing here imports transformers."""

from opstrata.kernels._transformers._patch import Patch, patch_model

__all__ = ["Patch", "patch_model"]
