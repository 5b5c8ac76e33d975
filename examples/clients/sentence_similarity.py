"""Rank sentences by how close their meaning is to the first, with MiniLM and tritonclient.

Upload `minilm` as the README shows, and `pip install 'tritonclient[http]' tokenizers`. Then:

    python sentence_similarity.py "A cat sleeps" "Shares fell today" "The kitten is napping"
"""

import argparse

import numpy as np
import tritonclient.http as triton
from tokenizers import Tokenizer

parser = argparse.ArgumentParser(description="Rank sentences by their likeness to the first.")
parser.add_argument("query")
parser.add_argument("sentences", nargs="+")
parser.add_argument("--server", default="127.0.0.1:8000")
arguments = parser.parse_args()

tokenizer = Tokenizer.from_pretrained("Xenova/all-MiniLM-L6-v2").compile()
encodings = tokenizer.encode_batch([arguments.query, *arguments.sentences])
tensors = {
    "input_ids": np.array([encoding.ids for encoding in encodings], np.int64),
    "attention_mask": np.array([encoding.attention_mask for encoding in encodings], np.int64),
    "token_type_ids": np.array([encoding.type_ids for encoding in encodings], np.int64),
}
inputs = [
    triton.InferInput(name, array.shape, "INT64").set_data_from_numpy(array)
    for name, array in tensors.items()
]
with triton.InferenceServerClient(arguments.server) as client:
    states = client.infer("minilm", inputs).as_numpy("last_hidden_state")

# A sentence's embedding is the direction of its real tokens' mean.
embeddings = (states * tensors["attention_mask"][..., None]).sum(axis=1)
embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True)
similarities = embeddings[1:] @ embeddings[0]
for similarity, sentence in sorted(zip(similarities, arguments.sentences, strict=True))[::-1]:
    print(f"{similarity:6.3f}  {sentence}")
