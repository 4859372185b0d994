import pytest

from multibox.cli.app import main
from multibox.cli.hints import list_assignment_hints


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("predict a.jpg --conf 0.5", "use --score."),
        ("predict a.jpg --max_det=5", "use --max-detections."),
        ("eval data --imgsz 640", "use --size"),
        ("track a.mp4", "predict SOURCE --track"),
        ("val data=a.yaml", "multibox eval"),
        ("predict a.jpg --scor 0.5", "Did you mean --score?"),
    ],
)
def test_unknown_name_gets_a_hint(capsys, command, expected):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert expected in capsys.readouterr().err


def test_assignments_get_hints():
    with pytest.raises(SystemExit, match=r"(?s)conf=0.5, use --score.*iou=0.7, use --iou"):
        main(["predict", "a.jpg", "conf=0.5", "--track", "--model", "run", "iou=0.7"])


def test_option_values_and_existing_paths_get_no_hint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "split=train").mkdir()
    command = "eval split=train --out name=a --rename a=b name=c --conf=1"
    assert list_assignment_hints(command.split()) == []
