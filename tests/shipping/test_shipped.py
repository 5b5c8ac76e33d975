"""The routes and pages of an installed server, which the scripts beside this start."""

import os
from html.parser import HTMLParser
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from tests.support import decoders, text
from tests.support.server import succeeded

pytestmark = pytest.mark.shipped


@pytest.fixture
def server():
    url = os.environ["SHIPPED_URL"]
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
        yield SimpleNamespace(url=url, http=http)


class Loads(HTMLParser):
    """What a page makes the browser fetch."""

    def __init__(self, page):
        super().__init__()
        self.addresses = []
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        address = dict(attributes).get("href" if tag == "link" else "src")
        if address and not address.startswith("data:"):
            self.addresses.append(address)


def test_the_pages_load_only_files_that_the_server_has(server):
    pages = [server.http.get(path) for path in ("/", "/docs")]
    assert ["<script" in page.text for page in pages] == [True, True]
    addresses = [page.url.join(it) for page in pages for it in Loads(page.text).addresses]
    assert {address.netloc for address in addresses} == {pages[0].url.netloc}
    assert {server.http.get(address).status_code for address in addresses} == {200}


def test_the_report_is_drawn_and_advice_is_given(server):
    assert "<svg" in server.http.get("/v2/models/add/report").text
    assert succeeded(server.http.get("/v2/models/add/advice"))["choices"]


def test_a_staged_embedder_answers_once_it_is_promoted(server):
    succeeded(text.upload_folder(server, "embedder", text.embedder_folder(), promote=False))
    succeeded(server.http.post("/v2/models/embedder/versions/1/promote"))
    sentence = " ".join(text.WORDS[-3:])
    with text.client_of(server) as client:
        [answer] = client.embeddings.create(model="embedder", input=sentence).data
    expected = text.unit(text.reference(text.encoder(), sentence).mean(axis=0))
    np.testing.assert_allclose(answer.embedding, expected, atol=1e-5)


def test_a_chat_is_streamed(server):
    model = decoders.optimum_decoder()
    succeeded(text.upload_folder(server, "decoder", decoders.decoder_folder(model)))
    asked = {"model": "decoder", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    with text.client_of(server) as client:
        chunks = client.chat.completions.create(**asked, temperature=0, stream=True)
        said = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    prompt = decoders.tokens_of("[user]Hi[assistant]")
    assert said == decoders.spelled(decoders.expected_tokens(model, prompt, 8))
