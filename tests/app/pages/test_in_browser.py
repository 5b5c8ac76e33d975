import json
import re
import subprocess
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from tests.support.models import parse
from tests.support.pages import AWKWARD, awkwardly_named, two_layers
from tests.support.server import ENVIRONMENT, Server

pytestmark = pytest.mark.browser

MIXES_ROWS = parse("(float[N, 4] x) => (float[N, 4] y) { y = Softmax<axis = 0>(x) }")
MIXED_TYPES = parse(
    """(float[N, 3, 224, 224] image, int64[N] id, string[2] word, bool flag, float16[1] half)
        => (float[N, 3, 1, 1] mean, int64[N] id, string[2] word, bool flag, float16[1] half) {
        mean = GlobalAveragePool(image)
    }"""
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    (repository / "broken/1").mkdir(parents=True)
    (repository / "broken/1/model.onnx").write_text("<b>no model</b>")
    with Server(repository) as server:
        server.put("mlp", two_layers())
        server.put("mixes", MIXES_ROWS)
        server.put("types", MIXED_TYPES)
        server.put("awkward", awkwardly_named())
        yield server


def panel(page, name):
    """That of the newest version."""
    heading = page.locator("summary strong").get_by_text(name, exact=True)
    return page.locator(".version", has=heading).first


def opened(page, name):
    found = panel(page, name)
    if found.get_attribute("open") is None:
        found.locator("summary").click()
    expect(found.locator("pre")).to_contain_text("curl")
    return found


def run_curl_line(version, **variables):
    line = version.locator("pre").text_content()
    env = ENVIRONMENT | {"no_proxy": "*"} | variables
    answer = json.loads(subprocess.run(line, shell=True, capture_output=True, env=env).stdout)
    assert "outputs" in answer, answer
    return {output["name"]: output for output in answer["outputs"]}


def drop(page, files):
    transfer = page.evaluate_handle(
        """files => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files) {
                transfer.items.add(new File([new Uint8Array(bytes)], name));
            }
            return transfer;
        }""",
        [[name, list(data)] for name, data in files.items()],
    )
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})


def test_the_console_lists_models_their_batching_and_devices(page, server):
    page.goto(server.url)
    expect(panel(page, "mlp")).to_contain_text(re.compile(r"version 1\s+ready\s+Batched"))
    expect(panel(page, "mixes")).to_contain_text(re.compile("Not batched: .*Softmax_y"))
    expect(panel(page, "broken")).to_contain_text(re.compile("unavailable.*<b>no model</b>", re.S))
    expect(page.locator("#devices tr")).to_contain_text(re.compile(r"mk2.*\d+%.*mlp/1", re.S))


def test_a_refresh_follows_the_server_and_keeps_what_was_typed(page, server):
    page.goto(server.url)
    field = opened(page, "mlp").get_by_label("Shape of x")
    field.fill("7,64")
    server.put("brief", MIXES_ROWS)
    expect(panel(page, "brief")).to_be_visible()
    server.http.delete("/v2/models/brief")
    expect(panel(page, "brief")).to_have_count(0)
    expect(field).to_have_value("7,64")
    expect(field).to_be_focused()


def test_curl_lines_run_as_they_are(page, server):
    page.goto(server.url)
    assert run_curl_line(opened(page, "mixes"))["y"]["data"] == [1, 1, 1, 1]
    outputs = run_curl_line(opened(page, "types"))
    assert outputs["mean"]["data"] == pytest.approx([0.5] * 3)
    assert outputs["word"]["data"] == ["text", "text"]
    opened(page, "mlp").get_by_label("Shape of x").fill("[3 x 64]")
    assert run_curl_line(panel(page, "mlp"))["y"]["shape"] == [3, 8]


def test_inputs_that_are_declared_alike_follow_until_they_are_edited(page, server):
    server.put("pair", parse("(float[N, S] a, float[N, S] b) => (float[N, S] y) { y = Add(a, b) }"))
    page.goto(server.url)
    a, b = (opened(page, "pair").get_by_label(f"Shape of {name}") for name in "ab")
    a.fill("2,8")
    expect(b).to_have_value("2,8")
    b.fill("1,8")
    expect(a).to_have_value("2,8")


def test_names_stay_text_in_the_console_the_shell_and_the_report(page, server):
    page.goto(server.url)
    version = opened(page, "awkward")
    assert version.locator("td").first.text_content() == f"{AWKWARD}x"
    assert list(run_curl_line(version)) == [f"{AWKWARD}y"]
    version.get_by_text("Show report").click()
    report = page.frame_locator("iframe")
    assert report.locator("#operators code").first.text_content().startswith(AWKWARD)
    assert page.locator("img").count() == report.locator("img").count() == 0


def test_dropped_files_are_served_under_the_models_file_name(page, server):
    page.goto(server.url)
    config = b'max_batch_size: 0\nname: "my-net-2"'
    drop(page, {"config.pbtxt": config, "my net (2).onnx": MIXES_ROWS.SerializeToString()})
    expect(page.get_by_role("status")).to_have_text("Serving my-net-2, version 1.")
    assert page.get_by_label("Bytes sent").evaluate("bar => bar.position") == 1
    expect(panel(page, "my-net-2").locator("pre")).to_contain_text("my-net-2/versions/1/infer")
    assert server.get("/v2/models/my-net-2/config")["max_batch_size"] == 0


def test_a_file_named_like_a_model_adds_a_version_only_when_confirmed(page, server):
    server.put("model", MIXES_ROWS)
    page.goto(server.url)
    expect(panel(page, "model")).to_be_visible()
    drop(page, {"model.onnx": two_layers().SerializeToString()})
    expect(page.get_by_role("status")).to_contain_text("There is a model named model.")
    assert server.get("/v2/models/model")["versions"] == ["1"]
    page.get_by_text("Send these files").click()
    expect(panel(page, "model")).to_contain_text("version 2")


def test_a_refused_upload_says_why_and_can_be_sent_again(page, server, tmp_path):
    (tmp_path / "stats.onnx").write_bytes(two_layers().SerializeToString())
    page.goto(server.url)
    page.set_input_files("[type=file]", tmp_path / "stats.onnx")
    expect(page.get_by_role("status")).to_contain_text("'stats' is reserved")
    page.get_by_label("Model name").fill("renamed")
    page.locator("#upload [name=recompute]").select_option("none")
    page.get_by_text("Send these files").click()
    expect(page.get_by_role("status")).to_have_text("Serving renamed, version 1.")
    profile = server.get("/v2/models/renamed/profile", shape="x:1,64")
    assert profile["options"]["recompute"] == "none"


def test_a_dropped_folder_is_named_as_the_cause(page, server, tmp_path):
    page.goto(server.url)
    devtools = page.context.new_cdp_session(page)
    dragged = {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1}
    for type in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": type, "x": 9, "y": 9, "data": dragged})
    expect(page.get_by_role("status")).to_contain_text("That is a folder")


def test_the_form_leads_to_the_report_or_says_what_is_wrong(page, server):
    page.goto(server.url)
    version = opened(page, "mlp")
    version.get_by_label("Shape of x").fill("4,63")
    version.get_by_text("Show report").click()
    expect(version.get_by_role("alert")).to_contain_text("expects shape [-1, 64]")

    version.get_by_label("Shape of x").fill("2048,64")
    version.get_by_label("Target").select_option("mk1")
    version.get_by_label("Tiles per IPU").fill("2")
    version.get_by_label("Find the largest batch").check()
    version.get_by_text("Show report").click()
    report = page.frame_locator("iframe")
    expect(report.locator("#verdict h2")).to_have_text("Does not fit on 1 mk1 IPU")
    expect(report.locator("#sweep")).to_contain_text("The largest batch that fits is")
    with page.expect_popup() as tab:
        page.get_by_text("Open in a tab").click()
    expect(tab.value).to_have_url(re.compile("/mlp/versions/1/report.*target=mk1"))


@pytest.mark.parametrize("width", [360, 1280])
def test_the_report_fetches_nothing_and_fits_the_window(page, server, width):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.set_viewport_size({"width": width, "height": 800})
    page.goto(f"{server.url}/v2/models/mlp/report?shape=x:64,64&ipus=2", wait_until="networkidle")
    assert requests == [page.url]
    expect(page.locator("#verdict h2")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_labels_of_many_ipus_do_not_overlap(page, server):
    page.goto(f"{server.url}/v2/models/mlp/report?shape=x:64,64&ipus=16")
    boxes = [label.bounding_box() for label in page.locator("#tiles text[y='-5']").all()]
    assert len(boxes) == 16
    assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(boxes))


def test_the_console_runs_no_script_but_its_own(browser, server):
    with browser.new_page() as page:
        response = page.goto(server.url)
        assert "frame-ancestors 'none'" in response.headers["content-security-policy"]
        with pytest.raises(Exception, match="Content Security Policy"):
            page.add_script_tag(content="document.title = 'changed'")
        assert page.title() == "ipuserve"


def test_keys_open_the_models_the_upload_and_the_report(page, tmp_path):
    with Server(tmp_path, "--api-key", "reader", "--admin-key", "manager") as server:
        page.goto(server.url)
        expect(page.locator("#trouble")).to_contain_text("needs the API key")
        page.get_by_label("API key").fill(" reader ")
        page.get_by_text("Use keys").click()
        expect(page.locator("#devices tr")).to_have_count(1)

        drop(page, {"net.onnx": MIXES_ROWS.SerializeToString()})
        expect(page.get_by_role("status")).to_contain_text("needs the admin key")
        page.get_by_label("Admin key").fill("manager")
        page.get_by_text("Use keys").click()
        page.get_by_text("Send these files").click()
        version = opened(page, "net")
        assert "reader" not in version.text_content()
        assert "y" in run_curl_line(version, IPUSERVE_API_KEY="reader")

        version.get_by_text("Show report").click()
        with page.expect_popup() as tab:
            page.get_by_text("Open in a tab").click()
        expect(tab.value.locator("#verdict h2")).to_have_text("Fits on 1 mk2 IPU")
        expect(tab.value.locator("#verdict")).to_have_css("display", "grid")  # so it is styled
