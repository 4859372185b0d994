import os

import pytest

from multibox.utils import system


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 16),
        ({"cpu.max": "max 100000\n"}, 16),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
        ({"cpu/cpu.cfs_quota_us": "400000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_cgroup_quota_caps_cpu_count(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(system, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    assert system.get_cpu_count() == expected


def test_override_environ_undoes_all_changes_after_an_error(monkeypatch):
    monkeypatch.setenv("OVERRIDDEN", "old")
    monkeypatch.setenv("DELETED", "old")
    expected = dict(os.environ)

    def modify_and_fail():
        with system.override_environ(OVERRIDDEN="new"):
            os.environ["ADDED"] = os.environ.pop("DELETED")
            raise RuntimeError(os.environ["OVERRIDDEN"])

    with pytest.raises(RuntimeError, match="new"):
        modify_and_fail()
    assert os.environ == expected
