"""Execute the README and each guide from top to bottom, in this process and on small fixtures."""

import re
import shutil
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from support.manual import (
    ROOT,
    SHELL_LANGUAGES,
    extract_code_blocks,
    get_page_id,
    split_arguments,
    split_command_lines,
)
from support.video import write_video

import multibox
from multibox.cli.app import main
from multibox.data.formats import write_dataset
from multibox.data.loading import load_dataset
from multibox.training import session

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md")), ROOT / "docs/labelling.md"]

# Setup commands, whose downloads `input_directory` provides, and third-party labeling tools.
SKIPPED_PROGRAMS = ("pip", "make", "git", "labelImg", "label-studio-converter")
SUBSTITUTIONS = {
    "0,216,768,216": "0,128,256,128",
    r'(?<=--classes )car\b|(?<=\[")car(?=")': "motorbike",  # the class in the fixture images
    r"hf:[\w/-]+": "bundled",  # tests have no network access
}
EXTRA_ARGUMENTS = {"bench": ["--seconds", "0.01"], "serve": ["--port", "0"]}


@pytest.fixture(scope="module")
def input_directory(shapes, tmp_path_factory):
    """Create every input file that the pages use. Synthetic shapes replace the real datasets."""
    directory = tmp_path_factory.mktemp("guide-inputs")
    dataset = load_dataset(shapes)
    split_sizes = {"train": 8, "val": 2, "test": 2}
    splits = {name: dataset.splits[name][:size] for name, size in split_sizes.items()}
    cells = replace(dataset, classes=("Platelets", "RBC", "WBC"), splits=splits)
    for name in ("BCCD_Dataset/BCCD", "data/VOCdevkit/VOC2007", "cells"):
        write_dataset(cells, "voc", directory / name)
    (directory / "slides").mkdir()
    for name in (
        "BCCD_Dataset/BCCD/JPEGImages/BloodImage_00007.jpg",
        "data/VOCdevkit/VOC2007/JPEGImages/000001.jpg",
        "slides/slide.jpg",
        "slide.jpg",
        "photo.jpg",
    ):
        shutil.copy(dataset.splits["test"][-1].path, directory / name)
    frames = make_motorbike_frames()
    write_video(directory / "car-detection.mp4", frames)
    for name, sample in zip(("photos", "more-photos"), dataset.splits["val"], strict=False):
        (directory / name).mkdir()
        shutil.copy(sample.path, directory / name)
    Image.fromarray(frames[0]).save(directory / "photos" / "street.jpg")
    return directory


def make_motorbike_frames():
    """Return ten frames in which a motorbike moves up across the middle row."""
    motorbike = Image.open(files("skimage") / "data" / "motorcycle_left.png").resize((240, 160))
    frames = [Image.new("RGB", (256, 256), "gray") for _ in range(10)]
    for index, frame in enumerate(frames):
        frame.paste(motorbike, (8, 84 - 8 * index))
    return [np.array(frame) for frame in frames]


@pytest.fixture(scope="module")
def short_training():
    """Limit `train` to two small steps, after it has parsed its options and loaded its data.

    Commands that differ only in their images, length and input size share one cached run.
    """
    run_directories = {}
    run_training = session.run_training

    def run_short_training(dataset, options, start_time):
        short = replace(options, minutes=None, epochs=1, size=64, batch=4, device="cpu")
        if short.arch not in (None, "nano"):  # VGG-16 is slow and needs a download
            short = replace(short, backbone="lcnet_035", weights="none")
        cache_key = dataset.classes, repr(replace(short, data="", out=None, split=None))
        if cache_key in run_directories and options.out:
            return multibox.Run(Path(shutil.copytree(run_directories[cache_key], options.out)))
        run = run_training(dataset, short, start_time)
        run_directories[cache_key] = run.folder.resolve()
        return run

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "run_training", run_short_training)
        yield


class PageRunner:
    """Execute a page's code blocks. Shell program NAME is emulated by the method `run_NAME`."""

    def __init__(self):
        self.namespace = {}
        self.served_app = None
        self.command_count = 0

    def run_page(self, markdown):
        for language, source in extract_code_blocks(markdown):
            if language == "python":
                exec(source, self.namespace)
            elif language in SHELL_LANGUAGES:
                for argv in map(split_arguments, split_command_lines(source)):
                    if argv and argv[0] not in SKIPPED_PROGRAMS:
                        getattr(self, f"run_{argv[0]}")(*argv[1:])

    def run_multibox(self, command, *arguments):
        """Run a command. `import` and LiteRT export are too slow, so they copy a fixture."""
        self.command_count += 1
        out = arguments[arguments.index("--out") + 1] if "--out" in arguments else ""
        if command == "import":  # covered by tests/importing
            shutil.copy(files("multibox") / "bundled" / "nano.safetensors", out)
        elif out.endswith(".tflite"):  # covered by `make test-litert`
            shutil.copy(ROOT / "tests" / "support" / "tiny.tflite", out)
        else:
            main([command, *arguments, *EXTRA_ARGUMENTS.get(command, [])])
        assert not out or Path(out).exists()

    def run_cp(self, source, target):
        shutil.copy(source, target)

    def run_curl(self, option, *arguments):
        url_path = urlsplit(arguments[-1]).path
        if option == "-LO":
            assert Path(Path(url_path).name).exists()
            return
        assert option == "-F"
        field, file_name = arguments[0].split("=@")
        with TestClient(self.served_app) as client:
            response = client.post(url_path, files={field: Path(file_name).read_bytes()})
        assert "detections" in response.json()

    def create_server(self, app):
        """Store `app` for `run_curl`, and return a server that does not block."""
        self.served_app = app
        return SimpleNamespace(run=lambda sockets: None)


@pytest.mark.slow
@pytest.mark.usefixtures("short_training")
@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_page_runs_from_top_to_bottom(page, input_directory, tmp_path, monkeypatch):
    markdown = page.read_text("utf-8")
    runner = PageRunner()
    # A page's outputs must not exist before it runs.
    output_names = re.findall(r"--out ([^/\s]+)", markdown)
    shutil.copytree(input_directory, tmp_path, ignore=lambda *_: output_names, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("multibox.serving.app.create_server", runner.create_server)
    monkeypatch.setattr("multibox.utils.system.configure_allocator", lambda: None)

    for pattern, replacement in SUBSTITUTIONS.items():
        markdown = re.sub(pattern, replacement, markdown)
    runner.run_page(markdown.partition("\n## In Python")[0])  # the end of labelling.md's steps

    assert runner.command_count
    if page.name == "count.md":
        assert runner.namespace["directions"] == ["in"]
