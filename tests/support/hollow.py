"""Models of real sizes whose large weights are holes in a sparse file: to profile, not to run."""

from math import prod

import numpy as np
import onnx

from tests.support.models import normal, parse


def save_hollow(folder, text, shapes, dtype=np.float32, **small):
    """`shapes` are those of the weights that are left as holes. Returns the model's path."""
    model, offset = parse(text, **small), 0
    for name, shape in shapes.items():
        weight = model.graph.initializer.add(name=name, dims=shape)
        weight.data_type = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        weight.data_location = onnx.TensorProto.EXTERNAL
        length = prod(shape) * np.dtype(dtype).itemsize
        for key, value in {"location": "weights", "offset": offset, "length": length}.items():
            weight.external_data.add(key=key, value=str(value))
        offset += length
    with (folder / "weights").open("wb") as file:
        file.truncate(offset)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def hollow_bert(folder, layers=12, width=768):
    """BERT's encoder, taking `input_ids` and `attention_mask`. The defaults are BERT-base's."""
    shapes = {"table": (30522, width)}
    small = {
        "split": np.array([0, 0, width // 64, 64]),
        "merge": np.array([0, 0, width]),
        "axes": np.array([1, 2]),
        "one": np.float32(1),
        "eighth": np.float32(0.125),
        "lowest": np.finfo(np.float32).min,
        "gain": normal(width),
        "shift": normal(width, seed=1),
    }

    def dense(y, x, depth, columns):
        shapes[f"{y}_weight"] = (depth, columns)
        small[f"{y}_bias"] = normal(columns, seed=len(small))
        return f"{y}_raw = MatMul({x}, {y}_weight) {y} = Add({y}_raw, {y}_bias)"

    def heads(y, x, order):
        split = f"{y}_split = Reshape({y}_flat, split) {y} = Transpose<perm={order}>({y}_split)"
        return f"{dense(f'{y}_flat', x, width, width)} {split}"

    text = """
        words = Gather(table, input_ids) h0 = LayerNormalization(words, gain, shift)
        seen = Cast<to=1>(attention_mask) unseen = Sub(one, seen) hidden = Mul(unseen, lowest)
        mask = Unsqueeze(hidden, axes)"""
    for n in range(layers):
        text += f"""
        {heads(f"q{n}", f"h{n}", [0, 2, 1, 3])}
        {heads(f"k{n}", f"h{n}", [0, 2, 3, 1])}
        {heads(f"v{n}", f"h{n}", [0, 2, 1, 3])}
        raw{n} = MatMul(q{n}, k{n}) scaled{n} = Mul(raw{n}, eighth) scores{n} = Add(scaled{n}, mask)
        weights{n} = Softmax(scores{n}) mixed{n} = MatMul(weights{n}, v{n})
        turned{n} = Transpose<perm=[0, 2, 1, 3]>(mixed{n}) context{n} = Reshape(turned{n}, merge)
        {dense(f"attended{n}", f"context{n}", width, width)}
        first{n} = Add(attended{n}, h{n}) middle{n} = LayerNormalization(first{n}, gain, shift)
        {dense(f"wide{n}", f"middle{n}", width, 4 * width)} active{n} = Gelu(wide{n})
        {dense(f"narrow{n}", f"active{n}", 4 * width, width)}
        second{n} = Add(narrow{n}, middle{n})
        h{n + 1} = LayerNormalization(second{n}, gain, shift)"""
    signature = f"(int64[N,S] input_ids, int64[N,S] attention_mask) => (float[N,S,?] h{layers})"
    return save_hollow(folder, f"{signature} {{ {text} }}", shapes, **small)
