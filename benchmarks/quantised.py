"""Quantised models: `python -m benchmarks.quantised gpu`, `cpu` or `errors`."""

import functools
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer

import isobit
from benchmarks import export, processes, zoo
from benchmarks.measuring import Measurement, Settings, Turn
from benchmarks.workloads import models as workloads
from isobit.cli.reports import kernel_profile, print_profile

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
app = typer.Typer(no_args_is_help=True, add_completion=False)

GPU_SETTINGS: dict[str, dict[str, Any]] = {
    "fp16": {"precision": "fp16"},
    "int8": {"precision": "fp16", "quantize": "int8"},
    "fp8": {"precision": "fp16", "quantize": "fp8"},
    "tf32": {"precision": "tf32"},
    "qdq": {"precision": "fp16"},  # of the file that ONNX Runtime's quantiser makes
}
Runner = Callable[[zoo.Inputs], Any]


@dataclass
class Real:
    """A model with trained weights, the samples that calibrate it, and others on which it is judged."""

    file: Path
    samples: list[zoo.Inputs]
    trials: list[zoo.Inputs]


def _resnet50() -> Real:
    import timm
    from sklearn.datasets import load_sample_images

    def write(path: Path) -> None:
        module = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
        export.export(module, crops[0], path, False, "torchscript", 17)

    photographs = [
        (image / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225) for image in load_sample_images().images
    ]
    crops = [
        {"x": image[top : top + 224, left : left + 224].transpose(2, 0, 1)[None].astype(np.float32)}
        for image in photographs
        for top in (0, 200)
        for left in (0, 130, 260, 390)
    ]
    return Real(export.cached("resnet50.a1_in1k.onnx", write), crops[::2], crops[1::2])


def _passages(name: str, length: int) -> list[Any]:
    """Of the licence, which every checkout has."""
    import transformers

    text = " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    return list(np.array(tokens[: 8 * length], np.int64).reshape(8, 1, length))


def _minilm_file(name: str) -> Path:
    import huggingface_hub

    return Path(huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx"))


def _minilm() -> Real:
    inputs = [
        {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        for ids in _passages("sentence-transformers/all-MiniLM-L6-v2", 128)
    ]
    return Real(_minilm_file("model"), inputs[::2], inputs[1::2])


class _Logits(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> Any:
        causal = torch.full((ids.shape[1], ids.shape[1]), -torch.inf).triu(1)[None, None]
        return self.model(ids, attention_mask=causal, use_cache=False).logits


def _smollm2() -> Real:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    inputs = [{"ids": ids} for ids in _passages(name, 64)]

    def write(path: Path) -> None:
        import transformers

        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
        options: dict[str, Any] = {"input_names": ["ids"], "output_names": ["y"], "opset_version": 17, "dynamo": False}
        torch.onnx.export(_Logits(model).eval(), (torch.from_numpy(inputs[0]["ids"]),), str(path), **options)

    return Real(export.cached("smollm2-135m.onnx", write), inputs[::2], inputs[1::2])


REAL = {"resnet50": _resnet50, "minilm": _minilm, "smollm2": _smollm2}


def _by_onnx_runtime(name: str, model: Real, form: str) -> Path:
    """Per channel, which is more accurate than its default."""
    import onnx
    from onnxruntime import quantization as q
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Reader(q.CalibrationDataReader):
        samples = iter(model.samples)

        def get_next(self) -> zoo.Inputs | None:
            return next(self.samples, None)

    def write(path: Path) -> None:
        logging.disable(logging.WARNING)
        if form == "dynamic":
            q.quantize_dynamic(model.file, path, per_channel=True)
        elif form == "int4":
            quantiser = MatMulNBitsQuantizer(onnx.load(model.file), block_size=32, is_symmetric=False)
            quantiser.process()
            onnx.save(quantiser.model.model, path)
        else:
            q.quant_pre_process(model.file, path, skip_symbolic_shape=True)
            q.quantize_static(path, path, Reader(), per_channel=True, activation_type=q.QuantType.QUInt8)
        logging.disable(logging.NOTSET)

    return export.cached(f"{name}-{form}.onnx", write)


def _onnx_runtime(file: Path, threads: int) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(file, options)
    return lambda inputs: session.run(None, inputs)[0]


def _isobit(file: Path, threads: int, **options: Any) -> Runner:
    engine = isobit.build(file, target="cpu", threads=threads, engine_cache_size=0, **options)
    return lambda inputs: next(iter(engine.run(inputs).values()))


def _zoo_engine(name: str, batch: str, setting: str, settings: Settings) -> tuple[isobit.Engine, zoo.Inputs]:
    file, inputs = export.onnx_file(name), zoo.inputs(name, int(batch or zoo.MODELS[name].large_batch))
    if setting == "qdq":
        file = _by_onnx_runtime(f"zoo-{name}", Real(file, [zoo.inputs(name)], []), "static")
    options: dict[str, Any] = GPU_SETTINGS[setting] | {
        "shapes": {key: x.shape for key, x in inputs.items()},
        "cache": settings.folder / "cache",
    }
    if "quantize" in options:
        options["calibrate"] = zoo.inputs(name)
    turn = Turn(settings)
    settings.run_beside()
    engine = isobit.build(file, target="cuda", tune=settings.tune, progress=turn.progress, **options)
    turn.take()
    return engine, inputs


def _prefill_engine(layers: str, quantize: str | None, settings: Settings) -> tuple[isobit.Engine, dict[str, Any]]:
    """In bfloat16 and without samples, so each row has a scale of its own."""
    import isobit.torch

    turn = Turn(settings)
    module, inputs = workloads.build("llama_prefill", "cuda", **({"layers": int(layers)} if layers else {}))
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    settings.run_beside()
    options: dict[str, Any] = {"quantize": quantize, "tune": settings.tune, "progress": turn.progress}
    (engine,) = isobit.torch.compile(torch.export.export(module, inputs), **options).engines
    turn.take()
    return engine, {port.name: x for port, x in zip(engine.inputs, inputs, strict=True)}


def _time_on_gpu(model: str, setting: str, settings: Settings) -> Measurement:
    name, _, size = model.partition(":")
    if name == "llama_prefill":
        engine, inputs = _prefill_engine(size, GPU_SETTINGS[setting].get("quantize"), settings)
    else:
        engine, inputs = _zoo_engine(name, size, setting, settings)
    result: Measurement = {"ms": statistics.median(engine.time(inputs, samples=settings.samples, runs=settings.runs))}
    if settings.profile:
        result["kernels"] = kernel_profile(engine.describe(), engine.time_kernels(inputs))
    return result


@app.command()
def gpu(
    rows: Annotated[list[str], typer.Argument(help=f"MODEL[:BATCH]=SETTING,..., of {', '.join(GPU_SETTINGS)}.")],
    tune: str = "fast",
    profile: Annotated[bool, typer.Option(help="Time each kernel too.")] = False,
) -> None:
    """Milliseconds on a GPU, of zoo models calibrated on one sample, and of llama_prefill[:LAYERS]."""
    cores = len(os.sched_getaffinity(0))
    pairs = [(row.partition("=")[0], setting) for row in rows for setting in row.partition("=")[2].split(",")]
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings("cuda", None, "fp16", tune, False, "torchscript", cores, 15, 10, profile, 300, Path(folder))
        tasks = {pair: functools.partial(_time_on_gpu, *pair, settings) for pair in pairs}
        for pair, result in processes.as_completed(tasks, cores):
            failed = isinstance(result, processes.Failure)
            print(f"{', '.join(pair)}: {result.reason if failed else format(result['ms'], '.3f')}", flush=True)
            if profile and not failed:
                print_profile(result["kernels"])


@app.command()
def cpu(runs: int = 20) -> None:
    """The least milliseconds of CPU time on one thread, beside ONNX Runtime on the same files."""
    resnet, minilm = _resnet50(), _minilm()
    for name, file, inputs in (
        ("resnet50, Q/DQ", _by_onnx_runtime("resnet50", resnet, "static"), resnet.trials[0]),
        ("MiniLM, dynamic", _minilm_file("model_quantized"), minilm.trials[0]),
        ("MiniLM, 4 bits", _by_onnx_runtime("minilm", minilm, "int4"), minilm.trials[0]),
    ):
        runners = {"isobit": _isobit(file, 1), "ONNX Runtime": _onnx_runtime(file, 1)}
        times: dict[str, list[float]] = {runner: [] for runner in runners}
        for _ in range(runs):
            for runner, run in runners.items():
                start = time.thread_time()
                run(inputs)
                times[runner].append(1000 * (time.thread_time() - start))
        print(f"{name}: " + ", ".join(f"{runner} {min(each):.2f}" for runner, each in times.items()), flush=True)


@app.command()
def errors(models: Annotated[list[str], typer.Argument(help=f"Some of {', '.join(REAL)}.")], threads: int = 1) -> None:
    """The relative L2 error against float32, beside that of ONNX Runtime's quantisers on the same samples."""
    for name in models:
        model = REAL[name]()
        exact = np.concatenate(list(map(_onnx_runtime(model.file, threads), model.trials)))
        ours = functools.partial(_isobit, model.file, threads)
        rows = {"isobit int8, calibrated": functools.partial(ours, quantize="int8", calibrate=model.samples)}
        if name != "resnet50":
            rows |= {f"isobit {kind}": functools.partial(ours, quantize=kind) for kind in ("int8", "fp8", "int4")}
        for form in ("static",) if name == "resnet50" else ("dynamic", "int4"):
            rows[f"ONNX Runtime {form}"] = functools.partial(
                _onnx_runtime, _by_onnx_runtime(name, model, form), threads
            )
        for row, prepare in rows.items():
            found = np.concatenate(list(map(prepare(), model.trials)))
            print(f"{name}, {row}: {np.linalg.norm(found - exact) / np.linalg.norm(exact):.2%}", flush=True)


if __name__ == "__main__":
    app()
