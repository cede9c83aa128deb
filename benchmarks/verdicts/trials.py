"""One case's honest results and faults, each as a record of what every method says of it."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

from benchmarks.verdicts import faults
from benchmarks.verdicts.subjects import Case
from isobit import _core
from isobit._check import modules, runners
from isobit._check.runners import Run
from isobit._check.session import Judge, Settings
from isobit._check.subject import Arrays, Subject
from isobit._check.tolerances import difference

Record = dict[str, Any]


def _assess(judge: Judge, run: Run, precision: str) -> Record:
    alone = judge.findings(Run(run.outputs, {}), precision, brief=True)
    inside = judge.findings(run, precision, brief=True)
    truth = judge.truth(precision)
    differences = [
        difference(y, truth[name]) or {"smallest_tolerance": np.inf, "cosine": 0} for name, y in run.outputs.items()
    ]
    judged = [x for x in inside["tensors"] if x["judgement"]]
    worst = max(judged, key=lambda x: x["judgement"]["score"], default=None)
    return {
        "node_by_node": inside["verdict"],
        "outputs_only": alone["verdict"],
        "culprit": None if inside["culprit"] is None else inside["tensors"][inside["culprit"]]["name"],
        "score": worst["judgement"]["score"] if worst else 0,
        "worst_operator": worst and worst["node"]["type"],
        "output_score": max((x["judgement"]["score"] for x in alone["outputs"]), default=np.inf),
        "tolerance": max(found["smallest_tolerance"] for found in differences),
        "cosine": min(found["cosine"] for found in differences),
    }


def _distance(a: Any, b: Any) -> float:
    """Without the masks' huge numbers, which 16 bits cannot hold."""
    a, b = (np.nan_to_num(np.asarray(x, np.float64), nan=1e30).clip(-1e4, 1e30) for x in (a, b))
    return float(np.linalg.norm(a - b))


class Trials:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.module, self.all_inputs = case.make()
        self.subject = modules.export(self.module, self.all_inputs)
        self.inputs = {name: self.all_inputs[name] for name, *_ in self.subject.graph.inputs}
        self.judge = self._judge(self.subject, self.inputs)

    @staticmethod
    def _judge(subject: Subject, inputs: Arrays, accumulation: str = "fp32") -> Judge:
        return Judge(subject, inputs, Settings(accumulation=accumulation, build={"threads": 1}))

    def _honest(self, runner: runners.Live, precision: str, judge: Judge | None = None) -> Record:
        run = next(runner.runs(self.subject, [self.inputs], self.subject.graph.tensors))
        return {"runner": runner.name, "precision": precision} | _assess(judge or self.judge, run, precision)

    def on_gpu(self, with_isobit: bool) -> Iterator[Record]:
        module = copy.deepcopy(self.module).cuda()
        torch.backends.cudnn.benchmark = self.case.seed % 2 == 1
        for precision, tf32 in (("model", False), ("fp16", False), ("model", True), ("bf16", False)):
            if not self.case.is_operator and (tf32 or precision == "bf16") and self.case.name != "resnet18_v2":
                continue  # each is another ensemble
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
            judge = self._judge(self.subject, self.inputs, "tf32") if tf32 else None
            record = self._honest(modules.runner(module, precision, self.all_inputs), precision, judge)
            yield record | {"precision": "tf32" if tf32 else precision}
        for precision in ("model", "fp16") if with_isobit else ():
            yield self._honest(
                runners.of_isobit(precision, {"target": "cuda", "tune": "none", "threads": 2}), precision
            )

    def on_cpu(self, faults_of_a_kind: float) -> Iterator[Record]:
        for precision in ("model", "fp16"):
            yield self._honest(modules.runner(self.module, precision, self.all_inputs), precision)
            yield self._honest(runners.of_isobit(precision, {"target": "cpu", "threads": 1, "cache": False}), precision)
        yield from self._with_onnxruntime(self.subject, self.inputs, self.judge, "model", faults_of_a_kind)
        converted = OnnxModel(convert_float_to_float16(self.subject.proto(), force_fp16_initializers=True))
        converted.topological_sort()
        half = Subject(converted.model.SerializeToString())
        inputs = {name: x.astype(np.float16) if x.dtype == np.float32 else x for name, x in self.inputs.items()}
        # An operator is judged as a float16 model, and a network as a float32 model that ran in float16.
        judge = self._judge(half, inputs) if self.case.is_operator else self.judge
        yield from self._with_onnxruntime(half, inputs, judge, "fp16", faults_of_a_kind)

    def _with_onnxruntime(
        self, model: Subject, inputs: Arrays, judge: Judge, precision: str, faults_of_a_kind: float
    ) -> Iterator[Record]:
        """Its honest result, and then its results on models with a fault."""
        runner = runners.of_onnxruntime(threads=1)
        declared = "model" if judge.subject is model else precision
        written = {name for node in model.proto().graph.node for name in node.output}
        names = [name for name in judge.subject.graph.tensors if name in written]
        honest = next(runner.runs(model, [inputs], names))
        yield {"runner": runner.name, "precision": precision} | _assess(judge, honest, declared)

        truth = _core.reference(judge.subject.proto(names).SerializeToString(), judge.sample)
        errors = {name: _distance(y, truth[name]) for name, y in honest.shown.items()}
        random = np.random.default_rng([self.case.seed, *self.case.name.encode(), *precision.encode()])
        for kind in faults.KINDS:
            for _ in range(int(faults_of_a_kind + random.random())):
                faulty: onnx.ModelProto = model.proto()
                tensor = faults.plant(faulty, kind, honest.shown, random)
                if tensor is None:
                    break
                shown = runner.call(runner.prepare(Subject(faulty.SerializeToString()), names, 0), inputs)
                moves = {
                    name: _distance(y, honest.shown[name]) / max(errors[name], 1e-300) for name, y in shown.items()
                }
                if not any(moves.values()):
                    continue
                run = Run({name: shown[name] for name in honest.outputs}, shown)
                sizes = {"move": max(moves.values()), "output_move": max(moves[name] for name in run.outputs)}
                yield {"fault": kind, "precision": precision, "tensor": tensor} | sizes | _assess(judge, run, declared)
