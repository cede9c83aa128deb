"""Traces a transformers model on the tokens of many sequences in one row, with its attention left to isobit.

Nothing here knows an architecture. All but attention treats each token by itself, so it cannot tell.
"""

import contextlib
import copy
import operator
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch import fx, nn
from torch.utils._python_dispatch import _disable_current_modes

from isobit import _core, _tensors
from isobit._core import Error
from isobit.llm._description import Description
from isobit.torch import _export, _pipeline
from isobit.torch._sizes import NoTermError, Sizes
from isobit.torch._steps import Step, Steps, dtype_name, is_item, is_tensor

_IMPLEMENTATION = "isobit"
_UNSTATED_LENGTH = 8192
_PROBED_KEYS = 1 << 20
# Arguments that models hand to every attention, and that change nothing here or that the mask says too.
_IGNORED = {"dropout", "position_ids", "cache_position", "use_cache", "output_attentions", "output_hidden_states"}
_IGNORED |= {"is_causal", "sliding_window"}
# What would change even greedy tokens, with the values that do not.
_LOGIT_SETTINGS: dict[str, object] = {"repetition_penalty": 1, "num_beams": 1}
_LOGIT_SETTINGS |= dict.fromkeys(("no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"))

_library = torch.library.Library("isobit", "FRAGMENT")
_library.define("attention(Tensor q, Tensor k, Tensor v, float scale, int window, float cap) -> Tensor")
torch.library.register_fake(
    "isobit::attention", lambda q, _, v, *__: q.new_empty(*q.shape[:2], v.shape[2]), lib=_library
)


def _refuse(reason: str) -> Error:
    return Error(f"isobit.llm cannot serve this model: {reason}. Compile it with isobit.torch instead.")


def _window_of(mask_function: Callable[..., torch.Tensor]) -> int | None:
    """How many keys a query sees, or 0 for all before it. None for a mask of another form."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():  # The trace must not see this.
        keys, queries = torch.arange(_PROBED_KEYS), torch.tensor([[1], [_PROBED_KEYS // 3], [_PROBED_KEYS - 1]])
        try:
            seen = mask_function(keys[0], keys[0], queries, keys).expand(len(queries), -1)
        except (IndexError, RuntimeError):  # It looks into the inputs.
            return None
        window = int(seen[-1].sum())
        is_band = window > 0 and torch.equal(seen, (keys <= queries) & (keys > queries - window))
    return window % _PROBED_KEYS if is_band else None


def _mask(*, mask_function: Callable[..., torch.Tensor], **_: Any) -> torch.Tensor:
    """Stands for the mask. What a model computes from it has no window, and is refused."""
    mask = torch.zeros(1, 1, 1, 1)
    mask.isobit_window = _window_of(mask_function)
    return mask


def _attention(
    module: nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Tensors come as [1, heads, tokens, size], and the result is [1, tokens, heads, size]."""
    scale, cap = options.pop("scaling", None), options.pop("softcap", None)
    if (window := getattr(attention_mask, "isobit_window", None)) is None:
        raise _refuse("its attention is not causal, or has a mask of its own")
    if unknown := [name for name, x in options.items() if name not in _IGNORED and x is not None and x is not False]:
        raise _refuse(f"its attention takes {', '.join(unknown)}")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    operands = (x[0].transpose(0, 1).to(v.dtype) for x in (q, k, v))
    return torch.ops.isobit.attention(*operands, float(scale), window, float(cap or 0))[None], None


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _mask)


class _Step(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        with self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][:, rows]):
            # Without a mask, transformers would look for the starts of sequences among the positions.
            inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": torch.ones_like(tokens)}
            return self.model(**{name: x[None] for name, x in inputs.items()}, use_cache=False).logits[0]


def _check_architecture(model: Any) -> None:
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise _refuse("it is not a causal language model")
    if any(getattr(config, name, 0) for name in ("num_local_experts", "num_experts", "n_routed_experts")):
        raise _refuse("it is a mixture of experts")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise _refuse(f"it has layers of the kind {', '.join(sorted(others))}")
    if getattr(model, "_is_stateful", False):
        raise _refuse("it is recurrent")
    if not model._supports_attention_backend:
        raise _refuse("transformers cannot replace its attention")
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()):
        raise _refuse("it numbers its positions by the tokens that are not padding, as RoBERTa does")


def _rescaling_modules(model: nn.Module) -> list[nn.Module]:
    """Beyond a length, these change every position's angles by the longest sequence in the batch."""
    return [each for each in model.modules() if getattr(each, "rope_type", None) in ("dynamic", "longrope")]


def _longest(model: Any) -> int | None:
    config = model.config.get_text_config()
    length: int | None = getattr(config, "max_position_embeddings", None)
    if any(each.rope_type == "longrope" for each in _rescaling_modules(model)):
        length = config.rope_parameters["original_max_position_embeddings"]
    return length


@contextlib.contextmanager
def _prepared(model: Any) -> Iterator[None]:
    with contextlib.ExitStack() as undo:

        def change(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        for module in model.modules():
            change(module, "training", False)
        for module in _rescaling_modules(model):
            change(module, "rope_type", "default")
            change(module, "inv_freq", module.original_inv_freq)
        change(model.config, "_attn_implementation", _IMPLEMENTATION)
        yield


def _in_type(model: Any, dtype: torch.dtype) -> Any:
    """Only the parameters, as transformers loads them: the frequencies of a rotary embedding stay in float32."""
    if model.dtype == dtype:
        return model
    converted = {id(x): nn.Parameter(x.detach().to(dtype), requires_grad=False) for x in model.parameters()}
    return copy.deepcopy(model, converted)


def _program_of(source: fx.GraphModule, sizes: Sizes) -> _core.AtenProgram:
    steps = Steps(sizes, draws_random_numbers=False)
    graph = source.graph
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    nodes = [n for n in graph.nodes if n.op == "call_function" and not is_item(n)]
    nodes = [n for n in nodes if is_tensor(n) or isinstance(n.meta.get("val"), list | tuple)]
    for node in nodes:
        if node.target is torch.ops.isobit.attention.default:
            operands, numbers = list(node.args[:3]), zip(("scale", "window", "cap"), node.args[3:], strict=True)
            arguments = [("", ("tensor", steps.key(x)), False) for x in operands] + [(*x, False) for x in numbers]
            steps.by_node[node] = Step("isobit.attention", arguments, operands, [steps.key(node)], None)
            continue
        try:
            steps.add(node)
        except NoTermError as error:
            raise _refuse(f"it uses {node.target}: {error}") from error
    program = steps.program(nodes)
    program.inputs = [steps.key(node) for node in graph.find_nodes(op="placeholder")]
    program.outputs = [steps.key(graph.output_node().args[0][0])]
    steps.declare(program, program.inputs)
    for node in filter(is_tensor, graph.find_nodes(op="get_attr")):
        weight = operator.attrgetter(node.target)(source).detach().cpu().contiguous()
        steps.declare(program, [steps.key(node)])
        program.add_weight(steps.key(node), _tensors.view(weight, writable=False, device=0, stream=0))
    return program


def _warn_of_ignored_settings(model: Any) -> None:
    config = getattr(model, "generation_config", None)
    if names := [name for name, idle in _LOGIT_SETTINGS.items() if (getattr(config, name, None) or idle) != idle]:
        warnings.warn(
            f"isobit.llm does not apply the {', '.join(names)} of the model's generation_config, so its tokens may "
            "differ from those of transformers' generate",
            stacklevel=2,
        )


def trace(model: Any, dtype: str | None, max_length: int | None) -> tuple[_core.AtenProgram, Description]:
    """The program shares the weights' memory."""
    _check_architecture(model)
    longest = _longest(model)
    if max_length and longest and max_length > longest:
        raise Error(f"max_length is {max_length}, and the model takes {longest} tokens; pass no more than that")
    model = _in_type(model, getattr(torch, dtype) if dtype else model.dtype)
    if model.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise Error(
            f"the model's weights are of type {dtype_name(model.dtype)}; pass precision='fp32', 'fp16' or 'bf16'"
        )
    _warn_of_ignored_settings(model)
    examples = tuple(torch.zeros(size, dtype=torch.int64, device=model.device) for size in (5, 5, 3))
    tokens, rows = torch.export.Dim("tokens", max=_core.LLM_MOST_TOKENS), torch.export.Dim("rows")
    with torch.autocast(model.device.type, enabled=False), _export.quietly():
        with _prepared(model):
            exported = _export.export_examples(_Step(model), examples, {}, ({0: tokens}, {0: tokens}, {0: rows}))
        functional = _export.decompose(exported, [])
        source = functional.module(check_guards=False)
    _pipeline.drop_idle_nodes(source.graph)
    if not source.graph.find_nodes(op="call_function", target=torch.ops.isobit.attention.default):
        raise _refuse("it has no attention that can be replaced")
    sizes = Sizes(source.graph, functional.range_constraints)
    for variable, most in zip(sizes.variables, (_core.LLM_MOST_TOKENS, _core.LLM_MOST_ROWS), strict=False):
        variable.least, variable.most = 1, most

    ends = getattr(getattr(model, "generation_config", None) or model.config, "eos_token_id", None)
    description = Description(
        vocabulary_size=source.graph.output_node().args[0][0].meta["val"].shape[1],
        max_length=max_length or longest or _UNSTATED_LENGTH,
        end_tokens=[ends] if isinstance(ends, int) else list(ends or ()),
        dtype=dtype_name(model.dtype),
        tokenizer=None,
    )
    return _program_of(source, sizes), description
