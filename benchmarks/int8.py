"""Time INT8 SSD300 from JPEG files to boxes, against torchvision's SSD300 in three runtimes.

multibox export runs/ssd300 --int8 DATA --out int8.onnx
python benchmarks/int8.py runs/ssd300 int8.onnx IMAGES
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from warnings import catch_warnings

import cyclopts
import numpy as np
import onnx
import torch
from helpers.baselines import build_torchvision_ssd300, list_images, read_tensor
from helpers.timing import print_timings, time_cases
from torch.utils.flop_counter import FlopCounterMode

import multibox
from multibox.exporting.onnx import OnnxQuantizer
from multibox.inference.engines.compiled_graph import CompiledGraph, compile_graph
from multibox.loading import resolve_model_path
from multibox.models.storage import read_network
from multibox.utils.dependencies import import_onnxruntime, import_openvino
from multibox.utils.system import get_cpu_count


def export_torchvision_model(baseline, example: torch.Tensor) -> bytes:
    """Export the torchvision model to ONNX, including its resizing and NMS."""
    with TemporaryDirectory() as work_directory, catch_warnings(action="ignore"):
        path = Path(work_directory, "ssd300.onnx")
        axes = {"image": {1: "height", 2: "width"}}
        torch.onnx.export(
            baseline, ([example],), path, input_names=["image"], dynamic_axes=axes, dynamo=False
        )
        return path.read_bytes()


def build_peak_int8_case(side: int = 48, channels: int = 256, depth: int = 24):
    """Return a function that runs dense 3 x 3 INT8 convolutions, and its operation count."""
    shape = f"float[1, {channels}, {side}, {side}]"
    layers = "".join(
        f'["c{n}"] y{n} = Conv<pads = [1, 1, 1, 1]>(x{n}, kernel) x{n + 1} = Relu(y{n}) '
        for n in range(depth)
    )
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(
        f"{header} chain ({shape} pixels) => ({shape} x{depth}) {{x0 = Relu(pixels) {layers}}}"
    )
    kernel = np.random.default_rng(0).normal(0, 0.03, (channels, channels, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(kernel, "kernel"))
    inputs = np.ones((1, channels, side, side), np.float32)
    quantizer = OnnxQuantizer(model)
    quantized = import_openvino().Core().read_model(quantizer.quantize(quantizer.layers, inputs))
    graph = CompiledGraph(compile_graph(quantized, "fp32"), "fp32", streams=1)
    return lambda: graph(inputs), 2 * kernel.size * side**2 * depth


@torch.no_grad()
def main(model: Path, int8: Path, images: Path, *, score: float = 0.01):
    network, paths = read_network(resolve_model_path(model)), list_images(images, 4)
    baseline, detector = build_torchvision_ssd300(network, score), multibox.load(int8)
    graph = export_torchvision_model(baseline, read_tensor(paths[0]))
    options = import_onnxruntime().SessionOptions()
    options.intra_op_num_threads = get_cpu_count()
    session = import_onnxruntime().InferenceSession(graph, options)
    core = import_openvino().Core()
    compiled = core.compile_model(core.read_model(graph), "CPU")

    def make_case(detect):
        return lambda: [detect(read_tensor(path)) for path in paths]

    cases = {
        "torchvision": make_case(lambda image: baseline([image])),
        "torchvision export, ONNX Runtime": make_case(
            lambda image: session.run(None, {"image": image.numpy()})
        ),
        "torchvision export, OpenVINO": make_case(lambda image: compiled(image.numpy())),
        "multibox INT8": lambda: [detector.predict(path, score=score) for path in paths],
    }
    peak_case, peak_operation_count = build_peak_int8_case()
    durations = time_cases(cases | {"peak": peak_case})
    peak = peak_operation_count / durations.pop("peak")
    print_timings("Single images", durations, len(paths))
    for name in list(cases)[:-1]:
        print(f"INT8 is {durations[name] / durations['multibox INT8']:.2f}x {name}")

    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, *network.card.size[::-1]))
    achieved = counter.get_total_flops() * len(paths) / durations["multibox INT8"]
    print(f"{achieved / 1e9:.0f} GOP/s of a peak of {peak / 1e9:.0f} GOP/s: {achieved / peak:.0%}")


if __name__ == "__main__":
    cyclopts.run(main)
