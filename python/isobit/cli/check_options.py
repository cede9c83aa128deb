"""The options that `check` and `reduce` share: the model, its inputs and the runners."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import isobit
from isobit import Error
from isobit._check import files, runners
from isobit._check.session import Settings
from isobit._check.subject import Arrays, Subject
from isobit._options import Progress
from isobit.cli import arrays, polygraphy, scripts

_POLYGRAPHY_SEED = 1
_note = logging.getLogger("isobit").info


def option(panel: str, text: str, *flags: str, metavar: str | None = None, **more: Any) -> Any:
    return typer.Option(*flags, help=text, metavar=metavar, rich_help_panel=panel, show_default=False, **more)


Texts = list[str] | None


@dataclasses.dataclass
class CheckOptions:
    model: Annotated[Path | None, typer.Argument(help="An ONNX model.", metavar="MODEL", show_default=False)] = None

    use_isobit: Annotated[bool, option("Runners", "isobit, the default. --trt means it too.", "--isobit", "--trt")] = (
        False
    )
    onnxrt: Annotated[bool, option("Runners", "ONNX Runtime.", "--onnxrt")] = False
    providers: Annotated[
        Texts,
        option("Runners", "ONNX Runtime's; cpu by default.", "--providers", metavar="NAME"),
    ] = None
    runner: Annotated[
        str | None, option("Runners", "Your own run(model_bytes, inputs) -> outputs.", metavar="FILE.py[:NAME]")
    ] = None
    engine: Annotated[Path | None, option("Runners", "A saved isobit engine.", metavar="FILE")] = None
    outputs_only: Annotated[bool, option("Runners", "Do not check node by node.", "--outputs-only")] = False

    precision: Annotated[str | None, option("Precision", "model (the default), fp16, bf16 or tf32.")] = None
    fp16: Annotated[bool, option("Precision", "--precision fp16", "--fp16")] = False
    bf16: Annotated[bool, option("Precision", "--precision bf16", "--bf16")] = False
    accumulation: Annotated[
        str | None, option("Precision", "What products may use: fp32 (the default), tf32, fp16, int8, fp8 or int4.")
    ] = None
    tf32: Annotated[bool, option("Precision", "--accumulation tf32", "--tf32")] = False

    inputs: Annotated[
        Texts,
        option(
            "Inputs",
            "[NAME=]FILE: .npy, .npz, .pb or Polygraphy's.",
            "--inputs",
            "--load-inputs",
            metavar="FILE",
        ),
    ] = None
    data_loader_script: Annotated[
        str | None, option("Inputs", "load_data() yields dicts of inputs.", metavar="FILE.py[:NAME]")
    ] = None
    input_shapes: Annotated[
        Texts,
        option(
            "Inputs",
            "Such as x:[1,3,224,224] or x=1x3x224x224.",
            "--input-shapes",
            "--shapes",
            metavar="NAME:SHAPE",
        ),
    ] = None
    val_range: Annotated[
        Texts, option("Inputs", "Uniform values, such as [0,1] or x:[-1,1].", metavar="[NAME:]RANGE")
    ] = None
    seed: Annotated[int | None, option("Inputs", "The seed of generated inputs.", min=0, max=2**31)] = None

    target: Annotated[str | None, option("isobit", "auto, cpu or cuda.")] = None
    emulate: Annotated[str | None, option("isobit", "sm_80, sm_90 or the like gives that GPU's bits on the CPU.")] = (
        None
    )
    arithmetic: Annotated[str | None, option("isobit", "ieee gives the same 16-bit results on every device.")] = None
    quantize: Annotated[str | None, option("isobit", "int8 or fp8; or int4, for the weights alone.")] = None
    keep_fp32: Annotated[Texts, option("isobit", "A node or operator to leave in float32.", metavar="NAME")] = None
    calibrate: Annotated[
        Texts, option("isobit", "Typical inputs, for --quantize and 16-bit ranges.", metavar="FILE")
    ] = None
    tune: Annotated[str | None, option("isobit", "none, fast (the default) or full.")] = None
    device: Annotated[int | None, option("isobit", "The number of the GPU.")] = None
    threads: Annotated[int | None, option("isobit", "CPU threads; all by default.", min=1)] = None

    def subject(self) -> Subject:
        if self.model is None:
            raise Error("no model is given; name an ONNX file")
        if self.model.suffix in (".isobit", ".engine", ".plan", ".trt"):
            raise Error(f"{self.model} is an engine; name its ONNX model, and pass --engine {self.model}")
        return Subject(self.model)

    def settings(self, progress: Progress, **more: Any) -> Settings:
        precision = _one_of("precision", self.precision, fp16=self.fp16, bf16=self.bf16) or "model"
        accumulation = _one_of("accumulation", self.accumulation, tf32=self.tf32) or "fp32"
        names = ("target", "emulate", "arithmetic", "quantize", "keep_fp32", "tune", "device", "threads")
        build = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.calibrate:
            build["calibrate"] = arrays.read_samples(self.calibrate)
        return Settings(precision, accumulation, not self.outputs_only, build=build, progress=progress, **more)

    def live_runners(self, flags: Sequence[str], settings: Settings) -> list[runners.Live]:
        """In the order of `flags`."""
        chosen = []
        for flag in dict.fromkeys(flags):
            if flag == "--onnxrt":
                chosen.append(runners.of_onnxruntime(self.threads, self.providers or ["cpu"]))
            elif flag == "--runner" and self.runner:
                chosen.append(runners.of_function(scripts.runner(self.runner)))
            elif flag == "--engine" and self.engine:
                shared = {key: value for key, value in settings.build.items() if key in ("target", "device", "threads")}
                chosen.append(runners.of_engine(isobit.load(self.engine, **shared)))
            else:
                if flag == "--trt":
                    _note("--trt selects isobit; to judge TensorRT's own result, pass its file to --load-outputs")
                chosen.append(runners.of_isobit(settings.precision, settings.build))
        return chosen

    def given_samples(self, names: Sequence[str]) -> list[Arrays] | None:
        if self.inputs and self.data_loader_script:
            raise Error("--inputs and --data-loader-script both give inputs; pass one of them")
        if self.data_loader_script:
            return scripts.load_samples(self.data_loader_script)
        return files.read_inputs(self.inputs, names) if self.inputs else None

    def samples(
        self, subject: Subject, count: int | None, *, as_polygraphy: bool = False
    ) -> tuple[list[Arrays], int | None]:
        """The inputs of each iteration, and their seed if they are generated."""
        if given := self.given_samples([name for name, *_ in subject.graph.inputs]):
            return [subject.conform(sample) for sample in given[:count]], None
        texts = [text if text.endswith("]") else ":".join(text.rsplit("=", 1)) for text in self.input_shapes or ()]
        shapes = polygraphy.by_name("--input-shapes", texts, polygraphy.shape, "x:[1,3,224,224]")
        if "" in shapes:
            raise Error("--input-shapes names no input; write it as x:[1,3,224,224]")
        ranges = polygraphy.by_name("--val-range", self.val_range, polygraphy.interval, "[0,1] or x:[0,1]")
        seed = self.seed if self.seed is not None else _POLYGRAPHY_SEED if as_polygraphy else 0
        if as_polygraphy:
            _note("the inputs are those that Polygraphy generates, so that saved outputs match; --inputs takes others")
        generate = subject.generate_as_polygraphy if as_polygraphy else subject.generate
        return [generate(seed + i, shapes, ranges) for i in range(count or 1)], seed


def _one_of(name: str, value: str | None, **flags: bool) -> str | None:
    values = sorted({flag for flag, given in flags.items() if given} | ({value} if value else set()))
    if len(values) > 1:
        raise Error(f"the {name} is given as {' and as '.join(values)}; choose one")
    return values[0] if values else None
