"""Compiles architectures beyond the zoo through isobit.torch: `python -m benchmarks.torch_sweep [NAMES]`.

Weights are random, and inputs and language models are small. The figures are the relative L2 errors of isobit's and
of eager PyTorch's float32 results, against eager PyTorch's in float64.
"""

import inspect
import warnings
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch import nn
from torch.utils import _pytree as pytree

import isobit.torch

Made = tuple[nn.Module, dict[str, Any]]


def _torchvision(name: str, *shape: int, **options: Any) -> Callable[[], Made]:
    def make() -> Made:
        import torchvision

        network = torchvision.models.get_model(name, weights=None, **options)
        return network, {next(iter(inspect.signature(network.forward).parameters)): torch.randn(2, 3, *shape)}

    return make


def _timm(name: str, size: int = 64, **options: Any) -> Callable[[], Made]:
    def make() -> Made:
        import timm

        return timm.create_model(name, pretrained=False, **options), {"x": torch.randn(2, 3, size, size)}

    return make


def _text() -> dict[str, Any]:
    mask = torch.arange(12) < torch.tensor([[12], [9]])
    return {"input_ids": torch.randint(3, 99, (2, 12)), "attention_mask": mask.long()}


def _translation() -> dict[str, Any]:
    return _text() | {"decoder_input_ids": torch.randint(3, 99, (2, 7))}


def _speech() -> dict[str, Any]:
    return {"input_features": torch.randn(2, 80, 32), "decoder_input_ids": torch.randint(3, 99, (2, 7))}


def _transformers(kind: str, inputs: Callable[[], dict[str, Any]] = _text, **options: Any) -> Callable[[], Made]:
    def make() -> Made:
        from transformers import AutoConfig, AutoModel

        config = AutoConfig.for_model(kind, use_cache=False, **options)
        return AutoModel.from_config(config), inputs()

    return make


_SMALL: dict[str, Any] = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_WORDS: dict[str, Any] = {"vocab_size": 100, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_ENCODER: dict[str, Any] = _SMALL | _WORDS | {"intermediate_size": 128}
_DECODER: dict[str, Any] = _ENCODER | {"num_key_value_heads": 2, "head_dim": 16}
_BOTH: dict[str, Any] = _WORDS | {"d_model": 64, "encoder_layers": 2, "decoder_layers": 2, "encoder_ffn_dim": 128}
_BOTH |= {"decoder_ffn_dim": 128, "encoder_attention_heads": 4, "decoder_attention_heads": 4}

ARCHITECTURES = {
    "alexnet": _torchvision("alexnet", 96, 96),
    "convnext_tiny": _torchvision("convnext_tiny", 64, 64),
    "densenet121": _torchvision("densenet121", 64, 64),
    "googlenet": _torchvision("googlenet", 64, 64, aux_logits=False, init_weights=False),
    "inception_v3": _torchvision("inception_v3", 107, 107, aux_logits=False, init_weights=False),
    "lraspp_mobilenet_v3": _torchvision("lraspp_mobilenet_v3_large", 64, 64, weights_backbone=None),
    "mnasnet0_5": _torchvision("mnasnet0_5", 64, 64),
    "mobilenet_v2": _torchvision("mobilenet_v2", 64, 64),
    "r2plus1d_18": _torchvision("r2plus1d_18", 4, 32, 32),
    "regnet_y_400mf": _torchvision("regnet_y_400mf", 64, 64),
    "shufflenet_v2_x0_5": _torchvision("shufflenet_v2_x0_5", 64, 64),
    "squeezenet1_1": _torchvision("squeezenet1_1", 64, 64),
    "swin_v2_t": _torchvision("swin_v2_t", 64, 64),
    "beit": _timm("beit_base_patch16_224", img_size=64, depth=2),
    "cait": _timm("cait_xxs24_224", img_size=64, depth=2),
    "coatnet": _timm("coatnet_nano_rw_224", img_size=64),
    "edgenext": _timm("edgenext_xx_small"),
    "eva02": _timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2),
    "ghostnet": _timm("ghostnet_050"),
    "mixer": _timm("mixer_s16_224", img_size=64),
    "mobilevit": _timm("mobilevit_xxs"),
    "nf_regnet": _timm("nf_regnet_b0"),
    "poolformer": _timm("poolformer_s12"),
    "pvt_v2": _timm("pvt_v2_b0"),
    "resnest14d": _timm("resnest14d"),
    "tf_efficientnet_lite0": _timm("tf_efficientnet_lite0"),
    "xcit": _timm("xcit_nano_12_p16_224", depth=2),
    "albert": _transformers("albert", **_ENCODER),
    "bart": _transformers("bart", _translation, **_BOTH),
    "bloom": _transformers("bloom", **_SMALL, **_WORDS),
    "clip_text": _transformers("clip_text_model", **_ENCODER),
    "deberta_v2": _transformers("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"], **_ENCODER),
    "fnet": _transformers("fnet", lambda: {"input_ids": _text()["input_ids"]}, **_ENCODER),
    "gemma2": _transformers("gemma2", **_DECODER),
    "gpt2": _transformers("gpt2", **_SMALL, **_WORDS),
    "gpt_neox": _transformers("gpt_neox", **_ENCODER),
    "llama": _transformers("llama", **_DECODER),
    "roberta": _transformers("roberta", **_ENCODER),
    "t5": _transformers("t5", _translation, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, **_WORDS),
    "whisper": _transformers("whisper", _speech, max_source_positions=16, decoder_start_token_id=1, **_BOTH),
}


class Result(NamedTuple):
    error: float
    eager_error: float
    summary: str

    @property
    def is_right(self) -> bool:
        return self.error <= 3 * self.eager_error

    @property
    def is_whole(self) -> bool:
        return "PyTorch runs" not in self.summary


def measure(name: str, device: str) -> Result:
    torch.manual_seed(0)
    network, inputs = ARCHITECTURES[name]()
    network.requires_grad_(False)
    for parameter in network.parameters():
        if parameter.min() == parameter.max():  # a head or a scale that starts at zero would hide errors
            parameter += 0.1 * torch.randn_like(parameter)
    _fit_batch_norms(network, inputs)
    network, inputs = network.eval().to(device), {key: x.to(device) for key, x in inputs.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled = isobit.torch.compile(network, kwarg_inputs=inputs, optimization_level=0)
    with torch.backends.cudnn.flags(enabled=False):  # which would use TF32
        results = [pytree.tree_leaves(module(**inputs)) for module in (compiled, network)]
        wide = {key: x.double() if x.is_floating_point() else x for key, x in inputs.items()}
        expected = pytree.tree_leaves(network.double()(**wide))
    errors = [[(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)] for found in results]
    return Result(torch.stack(errors[0]).max().item(), torch.stack(errors[1]).max().item(), compiled.summary)


def _fit_batch_norms(network: nn.Module, inputs: dict[str, Any]) -> None:
    """With default statistics a result may hardly depend on the input, which would hide errors."""
    norms = [layer for layer in network.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    for norm in norms:
        norm.momentum = 1
    if norms:
        network.train()(**{key: torch.randn(16, *x.shape[1:]) for key, x in inputs.items()})


def main(
    names: Annotated[list[str] | None, typer.Argument(help="All by default.")] = None,
    target: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
) -> None:
    """Print each architecture's error and what ran in PyTorch. The exit status is 1 if one is wrong."""
    results = []
    for name in names or ARCHITECTURES:
        results.append(measure(name, target))
        print(f"{name:24}{results[-1].error:9.1e}{results[-1].eager_error:9.1e}  {results[-1].summary}", flush=True)
    right = sum(result.is_right for result in results)
    print(f"Of {len(results)}, {right} are right and {sum(result.is_whole for result in results)} compile whole.")
    raise typer.Exit(0 if right == len(results) else 1)


if __name__ == "__main__":
    typer.run(main)
