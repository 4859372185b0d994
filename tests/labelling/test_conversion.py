import pytest
from support.labelling import LabelEditor, read_states, write_image

import multibox
from multibox.data.loading import load_dataset


@pytest.mark.parametrize("to", ["coco", "yolo"])
@pytest.mark.parametrize("has_splits", [False, True])
def test_converted_drafts_remain_drafts(to, has_splits, inputs, out, tmp_path, engine):
    write_image(inputs / "0.png", 40)  # `convert` drops drafts that resemble a reviewed image
    multibox.label(inputs, to="voc", out=out)
    LabelEditor(out).write_label("0.png", width=30)
    if has_splits:
        (out / "ImageSets/Main/default.txt").rename(out / "ImageSets/Main/train.txt")
    multibox.convert(out, to=to, out=(converted := tmp_path / "converted"))
    assert [sample.is_draft for sample in load_dataset(converted).samples] == [False] + [True] * 3
    drafts = multibox.label(inputs, out=converted, redraft=True)
    assert (drafts.pictures, drafts.redrafted) == (3, 3)
    assert read_states(converted)["0.png"] == "reviewed"


def test_format_without_journal_reports_lost_state(inputs, out, tmp_path, engine):
    multibox.label(inputs, to="voc", out=out)
    conversion = multibox.convert(out, to="tutorial", out=tmp_path / "converted")
    assert "Drafts no longer marked as drafts: 4" in conversion.losses
