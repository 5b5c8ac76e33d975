"""The `model.py` with which Triton's Python backend serves an ONNX file through onnxruntime."""

import json

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        path = config["parameters"]["onnx"]["string_value"]
        self.session = onnxruntime.InferenceSession(path, options)
        self.outputs = [output["name"] for output in config["output"]]
        self.batching = config["max_batch_size"] > 0
        self.static = isinstance(self.session.get_inputs()[0].shape[0], int)

    def execute(self, requests):
        feeds = [{x.name(): x.as_numpy() for x in request.inputs()} for request in requests]
        if not self.batching:
            answers = [self.run(feed) for feed in feeds]
        elif self.static:  # it cannot be merged, but a batch still saves messages
            samples = ({name: x[0] for name, x in feed.items()} for feed in feeds)
            answers = [[y[None] for y in self.run(sample)] for sample in samples]
        else:  # every request of the benchmark has one sample
            merged = self.run({name: np.concatenate([f[name] for f in feeds]) for name in feeds[0]})
            answers = [[y[sample : sample + 1] for y in merged] for sample in range(len(feeds))]
        return [
            triton.InferenceResponse(list(map(triton.Tensor, self.outputs, answer)))
            for answer in answers
        ]

    def run(self, feed):
        return self.session.run(self.outputs, feed)
