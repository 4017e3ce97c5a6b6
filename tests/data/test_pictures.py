import base64
import gc
import http.server
import json
import pickle
import re
import subprocess
import sys
import threading

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from forkwise.core import pictures
from forkwise.core.errors import UserError
from forkwise.core.types import as_messages
from forkwise.data.identity import identities
from forkwise.data.messages import as_prompt
from forkwise.data.problem_sets import read_problems
from forkwise.data.settings import DataSettings
from forkwise.jobs.inspection import preview
from forkwise.tasks.base import CustomTask
from tests.vision import data_url, encoded, noise

A, B = noise(12, 8), noise(6, 10, seed=1)


def read(source, **settings):
    return read_problems(source, CustomTask(), DataSettings(**settings))


def shown(problem):
    """Returns the prompt's text, with the letter of each picture in its place."""
    letters = iter(next(name for name, known in {"A": A, "B": B}.items() if known == each) for each in problem.images)
    text = "|".join(message["content"] for message in as_messages(problem.prompt))
    return pictures.TAG.sub(lambda _: f"[{next(letters)}]", text)


def user(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "set" / "pics").mkdir(parents=True)
    A.save(tmp_path / "set" / "pics" / "a.png")
    B.save(tmp_path / "set" / "pics" / "b", "bmp")
    return tmp_path / "set"


def as_file(folder, *rows):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / "rows.jsonl")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Q", "image": "pics/a.png"}, "[A]Q"),
        ({"question": "Q", "image": "pics/b"}, "[B]Q"),
        ({"question": "Q", "images": '["pics/a.png", "pics/b"]'}, "[A][B]Q"),
        ({"question": "Q", "image": data_url(A)}, "[A]Q"),
        ({"question": "Q", "image": base64.b64encode(encoded(A)).decode()}, "[A]Q"),
        ({"question": "Is <image> like <image>?", "images": ["pics/b", {"path": "pics/a.png"}]}, "Is [B] like [A]?"),
        ({"question": "Q", "image_1": "pics/a.png", "image_2": "pics/a.png", "image_3": None}, "[A][A]Q"),
        ({"question": "Q", "image": "lost.png", "decoded_image": data_url(A)}, "[A]Q"),
        ({"question": "Q", "image": "pics/a.png", "image_url": "https://example.org/a.png"}, "[A]Q"),
        ({"question": "Q", "system": "S", "image": "pics/a.png"}, "S|[A]Q"),
        ({"prompt": user("Q", {"type": "image"}, "R"), "images": ["pics/a.png"]}, "Q[A]R"),
        ({"prompt": user({"type": "image", "image": "pics/a.png"}, "Q"), "images": ["pics/a.png"]}, "[A]Q"),
        ({"prompt": user("Q", {"type": "image_url", "image_url": {"url": data_url(B)}})}, "Q[B]"),
        ({"conversations": [{"from": "human", "value": "<image>\nQ"}], "image": "pics/a.png"}, "[A]\nQ"),
        ({"question": "What is <image> in SVG?", "image": "python:3.11"}, "What is <image> in SVG?"),
    ],
)
def test_a_rows_pictures_take_their_places_in_its_prompt(row, expected, folder):
    assert [shown(each) for each in read(as_file(folder, row)).problems] == [expected]


def test_a_named_prompt_still_has_its_picture_unless_the_column_is_ignored(folder):
    file = as_file(folder, {"q": "Q", "image": "pics/a.png"})
    assert shown(read(file, prompt_column="q").problems[0]) == "[A]Q"
    assert shown(read(file, prompt_template="{{ q }}!").problems[0]) == "[A]Q!"
    assert read(file, prompt_column="q", ignore_columns=["image"]).problems[0].prompt == "Q"


def test_parquet_the_image_feature_and_pil_objects_give_the_same_prompt_and_hold_no_bytes(tmp_path):
    verl = {"prompt": [{"role": "user", "content": "<image>Q"}], "images": [{"bytes": encoded(A), "path": None}]}
    pq.write_table(pa.Table.from_pylist([verl]), tmp_path / "verl.parquet")
    features = datasets.Features({"question": datasets.Value("string"), "images": datasets.List(datasets.Image())})
    hub = datasets.Dataset.from_list([{"question": "Q", "images": [A]}], features)
    for source in (str(tmp_path / "verl.parquet"), hub):
        [problem] = read(source).problems
        assert shown(problem) == "[A]Q"
        assert [type(each) for each in problem.columns["images"]] == [pictures.Picture]
    assert shown(read([{"question": "Q", "image": A}]).problems[0]) == "[A]Q"


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of owner/set in the Hub's cache, where each file is a link to a blob."""
    repository = tmp_path / "hub" / "datasets--owner--set"
    (snapshot := repository / "snapshots" / "1").mkdir(parents=True)
    A.save(repository / "blob", "png")
    (snapshot / "a.png").symlink_to(repository / "blob")
    B.save(tmp_path / "private.png")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: str(snapshot))
    return snapshot


def test_a_file_from_the_hub_names_only_its_own_pictures_and_a_local_one_any(snapshot, tmp_path):
    private = tmp_path / "private.png"
    rows = [{"prompt": "Q", "image": name} for name in ("a.png", str(private), f"file://{private}")]
    rows.append({"prompt": user({"type": "image", "image": "../../../../private.png"}, "Q")})
    assert list(map(shown, read(as_file(snapshot, *rows)).problems)) == ["[A]Q", "[B]Q", "[B]Q", "[B]Q"]
    downloaded = read("hf://datasets/owner/set/rows.jsonl")
    assert list(map(shown, downloaded.problems)) == ["[A]Q"]
    assert ["only its own files" in reason for reason in downloaded.skipped] == [True] * 3


@pytest.mark.parametrize("place", ["text", "feature", "message"])
def test_a_data_set_from_the_hub_names_only_its_own_pictures(place, snapshot, tmp_path, monkeypatch):
    paths, text = [str(snapshot / "a.png"), str(tmp_path / "private.png"), "private.png"], datasets.Value("string")
    rows = [{"question": "Q", "image": path} for path in paths]
    features = {"question": text, "image": text if place == "text" else datasets.Image()}
    if place == "message":
        rows = [{"prompt": user({"type": "image", "image": path}, "Q")} for path in paths]
        part = {"type": text, "text": text, "image": datasets.Image()}
        features = {"prompt": datasets.List({"role": text, "content": datasets.List(part)})}
    hub = datasets.Dataset.from_list(rows, datasets.Features(features))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": hub})
    downloaded = read("owner/set:small")
    assert list(map(shown, downloaded.problems)) == ["[A]Q"]
    assert ["only its own files" in reason for reason in downloaded.skipped] == [True] * 2


def test_a_preview_shows_a_word_in_each_pictures_place(folder):
    rows = [{"prompt": prompt, "image": "pics/a.png"} for prompt in ("Is <image> red?", user("Q", {"type": "image"}))]
    found = preview({"data": [as_file(folder, *rows)], "task": "custom"})
    assert [row["prompt"] for row in found.rows] == ["Is [image] red?", [{"role": "user", "content": "Q[image]"}]]


def test_problems_are_the_same_only_if_their_pictures_are():
    problems = read([{"question": "Q", "image": each} for each in (A, B, A.copy())]).problems
    first, other, again = identities(problems, CustomTask())
    assert first == again != other


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"image": "pics/lost.png"}, "lost.png: there is no such image"),
        ({"image": "text.png"}, "text.png: the image is damaged"),
        ({"image": "cut.png"}, "cut.png: the image can't be read"),
        ({"image": "cut.jpg"}, "cut.jpg: the image can't be read"),
        ({"image": "huge.png"}, "huge.png: .* 9,000 x 9,000 pixels, over the limit"),
        ({"image": "https://example.org/a.png"}, "only with data.fetch_images=true"),
        ({"image": "pics/a.png", "question": "<image><image>"}, "it has 1 images for 2 places"),
        ({"image": None, "question": "<image>Q"}, "it has 0 images for 1 places"),
        ({"question": user({"type": "image"})}, "more image parts than it has images"),
    ],
)
def test_a_row_with_a_bad_picture_is_reported_and_never_read_as_text(row, reason, folder):
    (folder / "text.png").write_text("Not found")
    for name, kind in (("cut.png", "png"), ("cut.jpg", "jpeg")):
        (folder / name).write_bytes(encoded(noise(64, 64), kind)[:-300])
    if row.get("image") == "huge.png":
        Image.new("1", (9000, 9000)).save(folder / "huge.png")
    problems = read(as_file(folder, {"question": "Q", "image": "pics/a.png"}, {"question": "Q"} | row))
    [skipped] = problems.skipped
    assert len(problems.problems) == 1 and re.search(f"rows.jsonl, row 2: .*{reason}", skipped)


def test_an_address_is_fetched_only_if_allowed_and_a_request_reads_nothing(folder):
    requests = []

    class Files(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def log_message(self, *_):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}/pics/a.png"
        with pytest.raises(UserError, match="fetch_images"):
            read([{"question": "Q", "image_url": address}])
        for source in (address, str(folder / "pics" / "a.png"), (folder / "pics" / "a.png").as_uri()):
            with pytest.raises(ValueError, match="a data URL"):
                as_prompt(user({"type": "image_url", "image_url": {"url": source}}))
        assert not requests
        assert shown(read([{"question": "Q", "image_url": address}], fetch_images=True).problems[0]) == "[A]Q"
        server.shutdown()


@pytest.mark.parametrize("kind", ["jpeg", "png", "webp", "tiff"])
def test_a_rotated_photo_is_upright(kind):
    upright = Image.new("RGB", (32, 64))
    upright.paste("white", (0, 0, 32, 32))
    (exif := Image.Exif())[0x0112] = 6
    picture = pictures.inline_picture(encoded(upright.rotate(90, expand=True), kind, exif=exif))
    assert picture.size == picture.open().size == (32, 64)
    assert np.abs(np.asarray(picture.open(), float) - np.asarray(upright)).mean() < 3


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 128)), {}, (127, 127, 127)),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.new("L", (2, 2), 90), {}, (90, 90, 90)),
        (Image.new("I;16", (2, 2), 257 * 90), {}, (90, 90, 90)),
    ],
)
def test_transparency_and_greyscale_look_as_in_a_viewer(image, options, colour):
    assert pictures.inline_picture(encoded(image, **options)).open().getpixel((0, 0)) == colour


def test_a_file_that_changes_during_a_run_is_noticed(folder):
    noise(5, 5, seed=7).save(folder / "c.png")
    [problem] = read(as_file(folder, {"question": "Q", "image": "c.png"})).problems
    B.save(folder / "c.png")
    with pytest.raises(UserError, match="has changed"):
        _ = problem.images


def test_an_observations_picture_lasts_as_long_as_its_tokens_and_travels_with_them():
    tokens = pictures.tokens_of(pictures.inline_picture(image := noise(5, 5, seed=8)), 3)
    sent, key = pickle.dumps(tokens), int(tokens[0])
    del tokens
    gc.collect()
    with pytest.raises(UserError, match="lacks"):
        pictures.find(key)
    received = pickle.loads(sent)
    assert received == [key, key + 1, key + 2] and pictures.find(key).open() == image


@pytest.mark.slow
def test_reading_text_imports_no_image_library(folder):
    program = (
        "import sys; from forkwise.jobs.inspection import preview; "
        f"assert list(preview({{'data': {as_file(folder, {'question': 'Q', 'answer': '1'})!r}}}).rows); "
        "assert 'PIL' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
