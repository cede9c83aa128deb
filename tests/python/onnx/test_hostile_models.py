"""A model is data: it cannot take all memory, and its names reach neither code nor paths."""

import pytest

import graphs
import isobit
from benchmarks import limits


@pytest.mark.parametrize("name", limits.CASES)
def test_a_model_past_a_limit_is_refused_within_1_gb(name, tmp_path):
    refusal = limits.refuse(limits.CASES[name], tmp_path)
    assert limits.CASES[name].cause in refusal.message
    assert refusal.peak_mib < 10**9 / 2**20


def renamed(model, rename):
    for node in model.graph.node:
        node.name = rename(node.name)
        for names in (node.input, node.output):
            names[:] = map(rename, list(names))
    for item in (*model.graph.initializer, *model.graph.input, *model.graph.output, *model.graph.value_info):
        item.name = rename(item.name)
    for port in model.graph.input:
        for dimension in port.type.tensor_type.shape.dim:
            if dimension.dim_param:
                dimension.dim_param = rename(dimension.dim_param)
    return model


def test_names_reach_neither_generated_code_nor_paths(tmp_path, monkeypatch):
    """The cache is keyed on a kernel's source, so a build that compiles nothing has the sources of the one before."""

    def hostile(name):
        return f'../{{}}%s*/"\\\n#error MARK\n{name}'

    def build(model):
        calls = []
        options = {"target": "sm_90", "precision": "fp16", "tune": "none", "cache": tmp_path / "cache"}
        engine = isobit.build(model, **options, progress=lambda *call: calls.append(call))
        return engine, max((total for stage, _, total in calls if stage.startswith("compiling")), default=0)

    monkeypatch.chdir(tmp_path)
    assert build(graphs.dense())[1] > 0
    engine, compiled = build(renamed(graphs.dense(), hostile))
    assert (engine.inputs[0].name, compiled) == (hostile("x"), 0)
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]
    assert not list(tmp_path.rglob("*MARK*"))
