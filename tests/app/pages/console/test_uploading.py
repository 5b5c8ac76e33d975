import onnx
import pytest
from playwright.sync_api import expect

from tests.support.console import (
    MIXES_ROWS,
    confirm,
    drop,
    listed,
    opened,
    panel,
    press,
    question,
    run,
    saved,
    upload_status,
    version,
)
from tests.support.pages import two_layers
from tests.support.server import wait_until
from tests.support.serving import lay_out, listing
from tests.support.text import as_files, bare_folder, embedder_folder, encoder

pytestmark = pytest.mark.browser


def held_upload(page, name, path):
    """Drops the file, and gives its request, which has not yet left the browser."""
    held = []
    page.route(f"**/v2/models/{name}?*", lambda route: held.append(route), times=1)
    drop(page, path)
    wait_until(lambda: page.wait_for_timeout(10) or held)
    return held[0]


def test_dropped_files_are_served_under_the_models_file_name(page, server, tmp_path):
    lay_out(tmp_path, {"config.pbtxt": 'max_batch_size: 0\nname: "my-net-2"'})
    page.goto(server.url)
    drop(page, tmp_path / "config.pbtxt", saved(MIXES_ROWS, tmp_path / "my net (2).onnx"))
    expect(upload_status(page)).to_have_text("Serving my-net-2, version 1.")
    assert page.get_by_label("Bytes sent").evaluate("bar => bar.position") == 1
    expect(panel(page, "my-net-2").locator("pre")).to_contain_text("my-net-2/versions/1/infer")
    assert server.get("/v2/models/my-net-2/config")["max_batch_size"] == 0


def test_a_live_model_is_replaced_only_after_a_yes(page, server, tmp_path):
    server.put("live", MIXES_ROWS)
    same_name = saved(two_layers(), tmp_path / "live.onnx")
    page.goto(server.url)
    drop(page, same_name)
    confirm(page, "There is a model named live", "Cancel")
    expect(upload_status(page)).to_contain_text("Cancelled")
    drop(page, saved(two_layers(), tmp_path / "another.onnx"))
    expect(upload_status(page)).to_have_text("Serving another, version 1.")
    assert listed(server, "live")["versions"] == ["1"]

    press(opened(page, "live"), "Add a version")
    drop(page, tmp_path / "another.onnx")
    confirm(page, "version 1 goes on serving", "Stage")
    expect(upload_status(page)).to_have_text("Staged version 2 of live.")
    assert listed(server, "live")["default"] == "1"

    drop(page, same_name)
    confirm(page, "in place of version 1", "Replace")
    expect(upload_status(page)).to_have_text("Serving live, version 2.")
    assert listed(server, "live")["default"] == "2"


def test_it_asks_even_before_the_list_has_loaded(page, server, tmp_path):
    held = []
    page.route("**/v2/devices", lambda route: held.append(route), times=1)
    page.goto(server.url)
    drop(page, saved(MIXES_ROWS, tmp_path / "mlp.onnx"))
    confirm(page, "There is a model named mlp", "Cancel")
    expect(page.locator(".model")).to_have_count(0)
    held[0].continue_()


def test_it_asks_if_the_name_is_taken_while_the_files_are_on_their_way(page, server, tmp_path):
    page.goto(server.url)
    request = held_upload(page, "raced", saved(two_layers(), tmp_path / "raced.onnx"))
    server.put("raced", MIXES_ROWS)
    request.continue_()
    confirm(page, "in place of version 1", "Cancel")
    expect(upload_status(page)).to_have_text("Staged version 2 of raced.")
    assert listed(server, "raced")["default"] == "1"


def test_a_second_drop_is_refused_aloud_and_an_upload_can_be_cancelled(page, server, tmp_path):
    page.goto(server.url)
    held_upload(page, "slow", saved(MIXES_ROWS, tmp_path / "slow.onnx"))
    drop(page, saved(MIXES_ROWS, tmp_path / "second.onnx"))
    expect(page.locator("#notice")).to_contain_text("Another upload is under way")
    expect(page.locator("#notice")).to_be_in_viewport()
    with page.expect_event("requestfailed"):
        press(page, "Cancel upload")
    expect(upload_status(page)).to_contain_text("Cancelled")
    assert listed(server, "slow") is listed(server, "second") is None


def test_a_refused_upload_can_be_sent_again_and_its_options_are_its_own(page, server, tmp_path):
    page.goto(server.url)
    page.set_input_files("[type=file][multiple]", saved(two_layers(), tmp_path / "stats.onnx"))
    expect(upload_status(page)).to_contain_text("'stats' is reserved")
    page.get_by_label("Model name").fill("renamed")
    page.get_by_text("Options for the next upload").click()
    page.locator("#upload [name=precision]").select_option("fp16")
    press(page, "Send these files")
    expect(upload_status(page)).to_have_text("Serving renamed, version 1.")
    expect(version(panel(page, "renamed"), 1).locator("code")).to_have_text("precision=fp16")
    drop(page, saved(two_layers(), tmp_path / "plain.onnx"))
    expect(version(panel(page, "plain"), 1).locator("code")).to_have_text("")


@pytest.mark.parametrize(("name", "data"), [("beside", "w.bin"), ("below", "weights/w.bin")])
def test_files_add_up(page, server, tmp_path, name, data):
    (tmp_path / "weights").mkdir()
    onnx.save(two_layers(), tmp_path / f"{name}.onnx", save_as_external_data=True, location=data)
    page.goto(server.url)
    drop(page, tmp_path / f"{name}.onnx")
    expect(upload_status(page)).to_contain_text(data)
    drop(page, tmp_path / data.partition("/")[0])
    expect(upload_status(page)).to_have_text(f"Serving {name}, version 1.")


def test_a_folder_goes_whole_but_for_other_copies_of_its_weights(page, server, tmp_path):
    needed = as_files(embedder_folder())
    spare = [".git/HEAD", "model.safetensors", "onnx/model_q4.onnx", "onnx/model_q4.onnx_data"]
    lay_out(tmp_path / "whole", needed | dict.fromkeys(spare, "x"))
    page.goto(server.url)
    drop(page, tmp_path / "whole")
    expect(upload_status(page)).to_have_text("Serving whole, version 1.")
    stored = {name for name in listing(server.repository / "whole/1") if "." in name}
    assert stored == {name.removeprefix("onnx/") for name in needed} | {"ipuserve.json"}
    expect(run(panel(page, "whole"), "Embed")).to_contain_text("8 dimensions")


def test_it_asks_which_model_and_which_pooling(page, server, tmp_path):
    files = bare_folder() | {"model.onnx": None, "a.onnx": encoder(1), "b.onnx": encoder()}
    lay_out(tmp_path / "bare", as_files(files))
    page.goto(server.url)
    page.set_input_files("[webkitdirectory]", tmp_path / "bare")
    question(page).get_by_label("Choice").select_option("b.onnx")
    confirm(page, "Which is the model?", "Upload")
    confirm(page, "How does bare pool its tokens?", "Cancel")
    expect(upload_status(page)).to_contain_text("Cancelled")
    assert listed(server, "bare") is None
    press(page, "Send these files")
    question(page).get_by_label("Choice").select_option("cls")
    confirm(page, "How does bare pool its tokens?", "Use this pooling")
    expect(upload_status(page)).to_contain_text("Serving bare")
    [only] = listed(server, "bare")["details"]
    assert (only["tasks"], only["options"]["pooling"]) == (["embed"], "cls")


def test_it_says_when_labels_have_no_effect(page, server, tmp_path):
    config = 'output { name: "y" label_filename: "labels.txt" }'
    lay_out(tmp_path, {"labels.txt": "a\nb\nc\nd", "config.pbtxt": config})
    page.goto(server.url)
    drop(page, saved(MIXES_ROWS, tmp_path / "unlabelled.onnx"), tmp_path / "labels.txt")
    expect(upload_status(page)).to_contain_text("labels.txt has no effect, as no config.pbtxt")
    files = [tmp_path / "labels.txt", tmp_path / "config.pbtxt"]
    drop(page, saved(MIXES_ROWS, tmp_path / "labelled.onnx"), *files)
    expect(upload_status(page)).to_have_text("Serving labelled, version 1.")


def test_what_is_said_of_a_drop_comes_into_view(page, server, tmp_path):
    page.set_viewport_size({"width": 375, "height": 500})
    page.goto(server.url)
    opened(page, "mlp")
    page.locator(".device").scroll_into_view_if_needed()
    expect(page.locator("#upload")).not_to_be_in_viewport()
    drop(page, tmp_path)
    expect(upload_status(page)).to_contain_text("There is no .onnx file")
    expect(upload_status(page)).to_be_in_viewport(ratio=1)
