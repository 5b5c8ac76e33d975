"""Tiny text models, as folders: a file's name to its bytes."""

import json

import numpy as np
import openai

from tests.support.models import normal, oracle, parse

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "hi", "cat", "red", "kite", "the", "bird", "flies"]
WIDTH, POSITIONS = 8, 64
STEPS = {"Transformer": "", "Pooling": "1_Pooling", "Dense": "2_Dense", "Normalize": "3_Normalize"}


def as_files(contents):
    """Models, text and JSON values, as bytes. None leaves a file out."""

    def encoded(content):
        if isinstance(content, dict | list):
            content = json.dumps(content)
        if isinstance(content, str):
            return content.encode()
        return content if isinstance(content, bytes) else content.SerializeToString()

    return {name: encoded(content) for name, content in contents.items() if content is not None}


def upload_folder(server, name, contents, **options):
    parts = [("file", part) for part in as_files(contents).items()]
    return server.http.put(f"/v2/models/{name}", params=options, files=parts)


def client_of(server, key="none"):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0, http_client=http)


def refused_text(response, status=400):
    """The message of an error in OpenAI's shape."""
    assert response.status_code == status, response.text
    assert list(response.json()["error"]) == ["message", "type", "param", "code"]
    return response.json()["error"]["message"]


def word_tokenizer(**fields):
    """BERT's, but it keeps case. Like real exports, it stores a padding and a length."""

    def part(name, type_id=0):
        return {"Sequence" if len(name) == 1 else "SpecialToken": {"id": name, "type_id": type_id}}

    single = [part("[CLS]"), part("A"), part("[SEP]")]
    special = {t: {"id": t, "ids": [WORDS.index(t)], "tokens": [t]} for t in ("[CLS]", "[SEP]")}
    return {
        "version": "1.0",
        "added_tokens": [],
        "truncation": {"max_length": 5, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 12},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "[PAD]",
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, part("B", 1), part("[SEP]", 1)],
            "special_tokens": special,
        },
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": {word: at for at, word in enumerate(WORDS)},
        },
    } | fields


def encoder(labels=0, shape="N,S", output=None, width=WIDTH):
    """One layer of attention, so each state depends on every token, its place and its type."""
    output = output or ("logits" if labels else "last_hidden_state")
    head = "first = Gather<axis=1>(states, zero) {} = MatMul(first, head)"
    weights = {"head": normal(width, labels), "zero": np.int64(0)} if labels else {}
    return parse(
        f"""(int64[{shape}] input_ids, int64[{shape}] attention_mask, int64[{shape}] token_type_ids)
        => (float[{f"N,{labels}" if labels else f"{shape},{width}"}] {output}) {{
            length = Shape<start=1>(input_ids)
            placed = Slice(places, start, length)
            said = Gather(words, input_ids)
            typed = Gather(types, token_type_ids)
            x = Sum(said, typed, placed)
            q = MatMul(x, query)
            k = Transpose<perm=[0,2,1]>(x)
            scores = MatMul(q, k)
            seen = Cast<to=1>(attention_mask)
            row = Unsqueeze(seen, axis)
            bias = Log(row)
            masked = Add(scores, bias)
            shares = Softmax(masked)
            mixed = MatMul(shares, x)
            both = Add(mixed, x)
            states = MatMul(both, out)
            {(head if labels else "{} = Identity(states)").format(output)}
        }}""",
        words=normal(len(WORDS), width),
        types=normal(2, width),
        places=normal(POSITIONS, width),
        query=normal(width, width, seed=1) / np.float32(width),
        out=normal(width, width, seed=2) / np.float32(width),
        start=np.int64([0]),
        axis=np.int64([1]),
        **weights,
    )


def bare_folder(model=None, **config):
    """As Optimum leaves it."""
    return {
        "model.onnx": model or encoder(),
        "tokenizer.json": word_tokenizer(),
        "config.json": {"max_position_embeddings": POSITIONS} | config,
    }


def embedder_folder(steps=("Transformer", "Pooling", "Normalize"), model=None, **pooling):
    """As sentence-transformers leaves it."""
    return bare_folder() | {
        "model.onnx": None,
        "onnx/model.onnx": model or encoder(),
        "modules.json": [
            {"path": STEPS.get(step, step), "type": f"sentence_transformers.models.{step}"}
            for step in steps
        ],
        "1_Pooling/config.json": pooling or {"pooling_mode_mean_tokens": True},
    }


def reference(model, *sentences):
    """onnxruntime's output for one text or one pair, of known words, tokenized by hand."""
    first, *second = (sentence.split() for sentence in sentences)
    parts = [["[CLS]", *first, "[SEP]"], *([*words, "[SEP]"] for words in second)]
    ids = np.int64([[WORDS.index(word) for part in parts for word in part]])
    types = np.int64([[at for at, part in enumerate(parts) for _ in part]])
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": types}
    [output] = oracle(model, feed).values()
    return output[0]


def unit(vector):
    return vector / np.linalg.norm(vector)
