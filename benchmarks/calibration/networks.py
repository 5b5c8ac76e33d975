"""The networks of the published points, at their real sizes and with holes for weights."""

from collections.abc import Callable
from functools import partial
from math import ceil
from pathlib import Path
from typing import NamedTuple

from tests.support.hollow import hollow_bert, save_hollow


class Features(NamedTuple):
    name: str
    channels: int


class Network:
    """Writes an image classifier as ONNX text. Its BatchNorms are folded, as exporters do."""

    def __init__(self, side: int = 224) -> None:
        self.image = Features("image", 3)
        self._side = side
        self._lines: list[str] = []
        self._weights: dict[str, tuple[int, ...]] = {}

    def apply(self, operator: str, x: Features, *others: str) -> Features:
        name = f"t{len(self._lines)}"
        self._lines.append(f"{name} = {operator}({', '.join([x.name, *others])})")
        return Features(name, x.channels)

    def conv(
        self, x: Features, channels: int, size: int = 1, stride: int = 1, groups: int = 1
    ) -> Features:
        weights = self._weight(channels, x.channels // groups, size, size)
        operator = f"Conv<pads={[size // 2] * 4}, strides={[stride] * 2}, group={groups}>"
        return Features(self.apply(operator, x, weights, self._weight(channels)).name, channels)

    def activate(self, function: str, x: Features) -> Features:
        if function == "Swish":
            return self.apply("Mul", x, self.apply("Sigmoid", x).name)
        return self.apply(function, x)

    def save(self, folder: Path, pooled: Features) -> Path:
        flat = self.apply("Flatten", pooled)
        scores = self.apply("Gemm", flat, self._weight(flat.channels, 1000), self._weight(1000))
        image = f"float[batch,3,{self._side},{self._side}] image"
        text = f"({image}) => (float[batch,1000] {scores.name}) {{ {' '.join(self._lines)} }}"
        return save_hollow(folder, text, self._weights)

    def _weight(self, *shape: int) -> str:
        name = f"w{len(self._weights)}"
        self._weights[name] = shape
        return name


def resnet50(folder: Path) -> Path:
    """arXiv 1512.03385, with the stride on the 3x3 convolutions."""
    net = Network()
    x = net.apply("Relu", net.conv(net.image, 64, 7, 2))
    x = net.apply("MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>", x)
    for width, blocks in {64: 3, 128: 4, 256: 6, 512: 3}.items():
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = net.apply("Relu", net.conv(x, width))
            y = net.apply("Relu", net.conv(y, width, 3, stride))
            y = net.conv(y, 4 * width)
            shortcut = x if block else net.conv(x, 4 * width, 1, stride)
            x = net.apply("Relu", net.apply("Add", y, shortcut.name))
    return net.save(folder, net.apply("GlobalAveragePool", x))


class Block(NamedTuple):
    """An inverted residual. Without `squeezed` channels it has no gate."""

    size: int
    stride: int
    expanded: int
    squeezed: int
    channels: int


def _inverted(net: Network, x: Features, block: Block, activation: str, gate: str) -> Features:
    y = x if block.expanded == x.channels else net.activate(activation, net.conv(x, block.expanded))
    y = net.activate(activation, net.conv(y, y.channels, block.size, block.stride, y.channels))
    if block.squeezed:
        summary = net.conv(net.apply("GlobalAveragePool", y), block.squeezed)
        opening = net.apply(gate, net.conv(net.activate(activation, summary), y.channels))
        y = net.apply("Mul", y, opening.name)
    y = net.conv(y, block.channels)
    return net.apply("Add", y, x.name) if block.stride == 1 and y.channels == x.channels else y


def efficientnet(folder: Path, width: float, depth: float, side: int) -> Path:
    """arXiv 1905.11946, table 1."""
    sizes, strides = (3, 3, 5, 3, 5, 5, 3), (1, 2, 2, 2, 1, 2, 1)
    repeats = (1, 2, 2, 3, 3, 4, 1)
    stem, *widths = (8 * round(n * width / 8) for n in (32, 16, 24, 40, 80, 112, 192, 320))
    net = Network(side)
    x = net.activate("Swish", net.conv(net.image, stem, 3, 2))
    for stage, channels in enumerate(widths):
        for repeat in range(ceil(repeats[stage] * depth)):
            stride = 1 if repeat else strides[stage]
            expanded = x.channels * (6 if stage else 1)
            block = Block(sizes[stage], stride, expanded, x.channels // 4, channels)
            x = _inverted(net, x, block, "Swish", "Sigmoid")
    x = net.activate("Swish", net.conv(x, 4 * x.channels))
    return net.save(folder, net.apply("GlobalAveragePool", x))


def mobilenet_v3_large(folder: Path) -> Path:
    """arXiv 1905.02244, table 1."""
    sizes = (3, 3, 3, 5, 5, 5, 3, 3, 3, 3, 3, 3, 5, 5, 5)
    strides = (1, 2, 1, 2, 1, 1, 2, 1, 1, 1, 1, 1, 2, 1, 1)
    expanded = (16, 64, 72, 72, 120, 120, 240, 200, 184, 184, 480, 672, 672, 960, 960)
    squeezed = (0, 0, 0, 24, 32, 32, 0, 0, 0, 0, 120, 168, 168, 240, 240)
    channels = (16, 24, 24, 40, 40, 40, 80, 80, 80, 80, 112, 112, 160, 160, 160)
    net = Network()
    x = net.apply("HardSwish", net.conv(net.image, 16, 3, 2))
    for block in map(Block, sizes, strides, expanded, squeezed, channels):
        x = _inverted(net, x, block, "Relu" if block.channels < 80 else "HardSwish", "HardSigmoid")
    x = net.apply("GlobalAveragePool", net.apply("HardSwish", net.conv(x, 960)))
    return net.save(folder, net.apply("HardSwish", net.conv(x, 1280)))


def tutorial_matmul(folder: Path) -> Path:
    operands = "float[9000,6000] a, float[6000,300] b, float[300,200] c"
    text = f"({operands}) => (float[9000,200] y) {{ ab = MatMul(a, b) y = MatMul(ab, c) }}"
    return save_hollow(folder, text, {})


BUILDERS: dict[str, Callable[[Path], Path]] = {
    "resnet50": resnet50,
    "bert_base": hollow_bert,
    "bert_large": partial(hollow_bert, layers=24, width=1024),
    "effnet_b0": partial(efficientnet, width=1.0, depth=1.0, side=224),
    "effnet_b4": partial(efficientnet, width=1.4, depth=1.8, side=380),
    "mnv3_large": mobilenet_v3_large,
    "tutorial_matmul": tutorial_matmul,
}
