"""Classify a picture with an ImageNet model, such as a ResNet-50, through tritonclient.

    pip install 'tritonclient[http]' pillow
    curl -T resnet50.onnx http://127.0.0.1:8000/v2/models/resnet50
    python classify_image.py cat.jpg

The classes have names if the model was uploaded with a label file; docs/triton.md shows how.
"""

import argparse

import numpy as np
import tritonclient.http as triton
from PIL import Image, ImageOps

IMAGENET_MEAN = np.float32([0.485, 0.456, 0.406])
IMAGENET_DEVIATION = np.float32([0.229, 0.224, 0.225])

parser = argparse.ArgumentParser(description="Print a picture's five best classes.")
parser.add_argument("picture")
parser.add_argument("--model", default="resnet50")
parser.add_argument("--server", default="127.0.0.1:8000")
arguments = parser.parse_args()

with Image.open(arguments.picture) as picture:
    square = ImageOps.fit(ImageOps.exif_transpose(picture).convert("RGB"), (224, 224))
pixels = (np.asarray(square, np.float32) / 255 - IMAGENET_MEAN) / IMAGENET_DEVIATION
batch = pixels.transpose(2, 0, 1)[None]

with triton.InferenceServerClient(arguments.server) as client:
    metadata = client.get_model_metadata(arguments.model)
    input_name, output_name = metadata["inputs"][0]["name"], metadata["outputs"][0]["name"]
    image = triton.InferInput(input_name, batch.shape, "FP32").set_data_from_numpy(batch)
    best = triton.InferRequestedOutput(output_name, class_count=5)
    result = client.infer(arguments.model, [image], outputs=[best])

for entry in result.as_numpy(output_name).ravel():
    print(entry.decode())  # score:index, and then :label if there is one
print(f"On an IPU, an estimated {result.get_response()['parameters']['ipu_cycles']:,} cycles")
