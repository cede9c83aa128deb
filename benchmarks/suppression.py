"""What suppression adds to yolov5s at batch 1 on a GPU: `python -m benchmarks.suppression`."""

import statistics

import numpy as np
import onnx
import typer
from numpy.typing import NDArray

import isobit
from benchmarks import export, zoo

_ANCHORS, _CLASSES, _CANDIDATES, _OBJECTS = 25200, 80, 1000, 100
_TAILS = {
    "none": "kept = Identity(scores)",
    "EfficientNMS_TRT": """
        count, corners, kept, classes = TRT.EfficientNMS_TRT <box_coding = 1, max_output_boxes = 300,
            iou_threshold = 0.45, score_threshold = 0.25> (boxes, scores)""",
    "NonMaxSuppression": """
        by_class = Transpose <perm = [0, 2, 1]> (scores)
        kept = NonMaxSuppression <center_point_box = 1> (boxes, by_class, most, overlap, threshold)""",
}


def planted_objects() -> NDArray[np.float32]:
    """Rows of centre, size and class scores. Each object has ten boxes, which overlap no other object's."""
    random = np.random.default_rng(0)
    rows = np.zeros((1, _ANCHORS, 4 + _CLASSES), np.float32)
    anchors, objects = random.permutation(_ANCHORS)[:_CANDIDATES], np.arange(_CANDIDATES) % _OBJECTS
    rows[0, anchors, :2] = 60 * np.stack(np.divmod(objects, 10), 1) + random.uniform(30, 33, (_CANDIDATES, 2))
    rows[0, anchors, 2:4] = 50
    rows[0, anchors, 4 + objects % _CLASSES] = random.uniform(0.3, 0.9, _CANDIDATES)
    return rows


def detector(tail: str) -> onnx.ModelProto:
    """The seeded network finds nothing, so its results only perturb the planted ones."""
    model = onnx.load(export.onnx_file("yolov5s"))
    post = onnx.parser.parse_graph(f"""post () => (kept)
        <int64[3] parts = {{4, 1, {_CLASSES}}}, int64[1] most = {{300}},
         float[1] overlap = {{0.45}}, float[1] threshold = {{0.25}}, float weight = {{0.1}}> {{
            found_boxes, objectness, likelihoods = Split <axis = 2> (y, parts)
            found_scores = Mul(objectness, likelihoods)
            low_scores = Mul(found_scores, weight)
            boxes = Add(planted_boxes, found_boxes)
            scores = Add(planted_scores, low_scores)
            {_TAILS[tail]} }}""")
    planted = dict(zip(("planted_boxes", "planted_scores"), np.split(planted_objects(), [4], 2), strict=True))
    model.graph.node.extend(post.node)
    model.graph.initializer.extend(
        [*post.initializer, *(onnx.numpy_helper.from_array(x, n) for n, x in planted.items())]
    )
    model.graph.output[0].CopyFrom(post.output[0])
    if tail == "none":
        model.graph.output.add(name="boxes")
    model.opset_import.add(domain="TRT", version=1)
    return model


def main(target: str = "cuda", tune: str = "fast") -> None:
    """Print the milliseconds of the network up to its boxes and scores, and with each operator after them."""
    inputs = zoo.inputs("yolov5s")
    shapes = {name: x.shape for name, x in inputs.items()}
    for tail in _TAILS:
        engine = isobit.build(detector(tail), target=target, precision="fp16", shapes=shapes, tune=tune)
        kept = engine.run(inputs)["kept"]
        count = len(kept) if tail == "NonMaxSuppression" else int((kept > 0.25).sum())
        if count != (_CANDIDATES if tail == "none" else _OBJECTS):
            raise SystemExit(f"{tail} left {count} boxes")
        print(f"{tail}: {statistics.median(engine.time(inputs, samples=15, runs=10)):.3f} ms, {count} boxes")


if __name__ == "__main__":
    typer.run(main)
