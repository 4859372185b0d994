import numpy as np

from multibox.data.journal import JournalEntry
from multibox.labelling import ranking
from multibox.labelling.ranking import rank_drafts


def make_entry(name, uncertainty=0.5, scene=None, class_name="cat", **fields):
    rng = np.random.default_rng(ord(name) if scene is None else scene)
    defaults = {
        "model": "model",
        "label_digest": "digest",
        "class_scores": {class_name: 0.6} if class_name else {},
        "thumbnail": rng.bytes(192),
    }
    return JournalEntry(name, name, name, uncertainty=uncertainty, **defaults | fields)


def get_order(drafts, reviewed=()):
    return "".join(entry.file_name for entry in rank_drafts(drafts, reviewed))


def test_uncertain_drafts_come_first(monkeypatch):
    drafts = [make_entry("a", 0.05), make_entry("b", 0.6), make_entry("c", 1, class_name=None)]
    assert get_order(drafts) == "cba"
    monkeypatch.setattr(ranking, "_MAX_GREEDY_STEPS", 1)
    assert get_order(drafts) == "cba"


def test_repeated_and_reviewed_scenes_come_last():
    drafts = [make_entry("a", 0.9, scene=1), make_entry("b", 0.8, scene=1), make_entry("c", 0.3)]
    assert get_order(drafts) == "acb"
    assert get_order(drafts, [make_entry("r", scene=1, is_reviewed=True)])[0] == "c"


def test_class_that_is_rare_among_reviewed_images_comes_first():
    drafts = [make_entry("a", 0.5), make_entry("b", 0.4, class_name="dog")]
    assert get_order(drafts) == "ab"
    assert get_order(drafts, [make_entry(name, is_reviewed=True) for name in "rstuv"]) == "ba"


def test_released_entries_are_ranked_by_uncertainty_per_object():
    fields = {"label_digest": None, "class_scores": {}, "thumbnail": b""}
    drafts = [make_entry("a", 2, objects=20, **fields), make_entry("b", 0.6, objects=1, **fields)]
    assert get_order([*drafts, make_entry("c", 0.5, objects=0, **fields)]) == "cba"
