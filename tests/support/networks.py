"""A small transformer and a small CNN, spelled as exporters spell them."""

import numpy as np

from tests.support.models import normal, parse

VOCABULARY, WIDTH, HEADS, POSITIONS = 50, 64, 4, 40


def transformer(layers=2):
    """BERT's encoder at opset 11, for any batch and length. See `tokens` for its inputs."""
    weights = {
        "words": normal(VOCABULARY, WIDTH),
        "places": normal(POSITIONS, WIDTH),
        "zero": [0],
        "first": [1],
        "second": [2],
        "split": [HEADS, WIDTH // HEADS],
        "width": [WIDTH],
    }
    scalars = {"one": 1, "two": 2, "half": 0.5, "root2": 2**0.5, "eps": 1e-12, "lowest": -3.4e38}
    weights |= {name: np.float32(value) for name, value in {**scalars, "scale": 4}.items()}

    def dense(y, x, rows, columns):
        weights[f"{y}_w"] = normal(rows, columns, seed=len(weights)) / np.float32(rows**0.5)
        weights[f"{y}_b"] = normal(columns, seed=len(weights))
        return f"{y}_p = MatMul({x}, {y}_w)  {y} = Add({y}_p, {y}_b)"

    def heads(y, x, order):
        return f"""{dense(f"{y}_d", x, WIDTH, WIDTH)}
            {y}_r = Reshape({y}_d, by_head)  {y} = Transpose<perm={order}>({y}_r)"""

    def norm(y, x, residual):
        weights[f"{y}_g"], weights[f"{y}_b"] = normal(2, WIDTH, seed=len(weights))
        return f"""{y}_x = Add({x}, {residual})  {y}_m = ReduceMean<axes=[-1]>({y}_x)
            {y}_c = Sub({y}_x, {y}_m)  {y}_q = Pow({y}_c, two)  {y}_v = ReduceMean<axes=[-1]>({y}_q)
            {y}_e = Add({y}_v, eps)  {y}_s = Sqrt({y}_e)  {y}_n = Div({y}_c, {y}_s)
            {y}_k = Mul({y}_n, {y}_g)  {y} = Add({y}_k, {y}_b)"""

    body = f"""size = Shape(ids)  length = Slice(size, first, second)
        by_head = Concat<axis=0>(size, split)  by_token = Concat<axis=0>(size, width)
        word = Gather(words, ids)  place = Slice(places, zero, length)
        {norm("h0", "word", "place")}
        wide = Unsqueeze<axes=[1,2]>(mask)  real = Cast<to=1>(wide)
        hidden = Sub(one, real)  bias = Mul(hidden, lowest)"""
    for n in range(layers):
        body += f"""
            {heads(f"q{n}", f"h{n}", [0, 2, 1, 3])}  {heads(f"k{n}", f"h{n}", [0, 2, 3, 1])}
            {heads(f"v{n}", f"h{n}", [0, 2, 1, 3])}
            s{n} = MatMul(q{n}, k{n})  d{n} = Div(s{n}, scale)  m{n} = Add(d{n}, bias)
            p{n} = Softmax<axis=3>(m{n})  c{n} = MatMul(p{n}, v{n})
            t{n} = Transpose<perm=[0,2,1,3]>(c{n})  j{n} = Reshape(t{n}, by_token)
            {dense(f"o{n}", f"j{n}", WIDTH, WIDTH)}  {norm(f"a{n}", f"o{n}", f"h{n}")}
            {dense(f"u{n}", f"a{n}", WIDTH, 4 * WIDTH)}
            r{n} = Div(u{n}, root2)  e{n} = Erf(r{n})  f{n} = Add(e{n}, one)
            g{n} = Mul(u{n}, f{n})  i{n} = Mul(g{n}, half)
            {dense(f"z{n}", f"i{n}", 4 * WIDTH, WIDTH)}  {norm(f"h{n + 1}", f"z{n}", f"a{n}")}"""
    head = f"(int64[B,S] ids, int64[B,S] mask) => (float[B,S,{WIDTH}] y)"
    return parse(f"{head} {{ {body}  y = Identity(h{layers}) }}", opset=11, **weights)


def tokens(*lengths):
    mask = (np.arange(max(lengths)) < np.array(lengths)[:, None]).astype(np.int64)
    return {"ids": np.random.default_rng(lengths).integers(0, VOCABULARY, mask.shape), "mask": mask}


def quantised_layers(width=256):
    """Two layers as onnxruntime quantises them: each request's range is found as it runs."""
    weights, body = {"step": np.float32(0.002)}, ""
    for n, (x, y) in enumerate([("x", "h"), ("h", "y")]):
        weights[f"w{n}"] = (normal(width, width, seed=n) * 30).clip(-127, 127).astype(np.int8)
        body += f"""q{n}, s{n}, z{n} = DynamicQuantizeLinear({x})
            i{n} = MatMulInteger(q{n}, w{n}, z{n})  f{n} = Cast<to = 1>(i{n})
            k{n} = Mul(s{n}, step)  p{n} = Mul(f{n}, k{n})  {y} = Add(p{n}, {x})
        """
    shape = f"float[B, S, {width}]"
    return parse(f"({shape} x) => ({shape} y) {{ {body} }}", **weights)


def cnn():
    """A ResNet's stem, one bottleneck block and its head, for any batch and image size."""
    shapes = {
        "stem": (16, 3, 7, 7),
        "narrow": (8, 16, 1, 1),
        "middle": (8, 8, 3, 3),
        "widen": (32, 8, 1, 1),
        "skip": (32, 16, 1, 1),
        "head": (10, 32),
    }
    weights = {name: normal(*shape) * np.float32(0.2) for name, shape in shapes.items()}
    weights |= {f"{name}_b": normal(shape[0], seed=1) for name, shape in shapes.items()}
    text = """(float[B,3,H,W] x) => (float[B,10] y) {
        a = Conv<strides=[2,2], pads=[3,3,3,3]>(x, stem, stem_b)  b = Relu(a)
        c = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(b)
        d = Conv(c, narrow, narrow_b)  e = Relu(d)
        f = Conv<strides=[2,2], pads=[1,1,1,1]>(e, middle, middle_b)  g = Relu(f)
        h = Conv(g, widen, widen_b)  i = Conv<strides=[2,2]>(c, skip, skip_b)
        j = Add(h, i)  k = Relu(j)  l = GlobalAveragePool(k)  m = Flatten(l)
        y = Gemm<transB=1>(m, head, head_b) }"""
    return parse(text, **weights)
