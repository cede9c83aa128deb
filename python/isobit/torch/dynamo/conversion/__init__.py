"""The names that Torch-TensorRT has under `dynamo.conversion`."""

from isobit.torch.dynamo.conversion import plugins

__all__ = ["plugins"]
