"""A PopART script in which only the import has changed: two layers, each on an IPU of its own."""

import numpy as np

from engine import popart

builder = popart.Builder()
x = y = builder.addInputTensor(popart.TensorInfo("FLOAT16", [4, 64]), "x")
for ipu in range(2):
    with builder.virtualGraph(ipu), builder.nameScope(f"layer{ipu}"):
        weights = builder.addInitializedInputTensor(np.full((64, 64), 1 / 32, np.float16))
        y = builder.aiOnnx.matmul([y, weights])
        builder.setAvailableMemoryProportion(y, 0.3)
        y = builder.aiGraphcore.gelu([y])
builder.addOutputTensor(y)

options = popart.SessionOptions()
options.virtualGraphMode = popart.VirtualGraphMode.Manual
session = popart.InferenceSession(
    fnModel=builder.getModelProto(),
    dataFlow=popart.DataFlow(3, [y]),
    deviceInfo=popart.DeviceManager().createIpuModelDevice({"numIPUs": 2}),
    userOptions=options,
)
session.prepareDevice()
anchors = session.initAnchorArrays()
session.run(popart.PyStepIO({x: np.full((3, 4, 64), 4, np.float16)}, anchors))
print(y, anchors[y].shape, anchors[y].max())
print(session.getSummaryReport())
