"""Redraws docs/check.png: the report on a ResNet-50 in which one convolution leaves a tile unwritten."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from playwright.sync_api import sync_playwright

import isobit
from benchmarks import export, zoo
from benchmarks.verdicts.faults import Site

NODE = "/layer3/layer3.2/conv2/Conv"


def faulty_runtime(data: bytes, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    model = onnx.load_from_string(data)
    written = np.ones((1, 256, 14, 14), np.float32)
    written[:, 96:112, 8:12] = 0
    Site(model.graph, [node.name for node in model.graph.node].index(NODE), written).follow_with("Mul", written)
    return isobit.build(model, target="cpu", precision="fp16", cache=False).run(inputs)


with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    model, report = Path(folder, "resnet50.onnx"), Path(folder, "report.html")
    model.symlink_to(export.onnx_file("resnet50").resolve())
    isobit.check(model, zoo.inputs("resnet50"), faulty_runtime, precision="fp16").save_html(report)
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1100, "height": 600}, device_scale_factor=1.5)
    page.goto(report.as_uri())
    above_the_outputs = {"x": 0, "y": 0, "width": 1100, "height": page.locator("details").bounding_box()["y"] - 1}
    page.screenshot(path=Path(__file__).parents[1] / "docs/check.png", full_page=True, clip=above_the_outputs)
