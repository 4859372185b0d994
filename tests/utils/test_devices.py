"""Device selection, with mocked GPUs."""

import pytest
import torch

from multibox import MultiboxError
from multibox.utils.devices import list_usable_devices, select_device


@pytest.fixture
def mock_gpus(monkeypatch):
    def mock_gpus(
        *capabilities, has_driver=True, mps=False, arch_list=("sm_75", "sm_80", "compute_120")
    ):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: has_driver)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(arch_list))
        monkeypatch.setattr(torch.mps, "is_available", lambda: mps)

    return mock_gpus


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 0), (13, 0)])
def test_auto_selects_a_supported_gpu(mock_gpus, capability):
    mock_gpus(capability, capability)
    assert (str(select_device("auto")), select_device("cuda:1").index) == ("cuda", 1)


@pytest.mark.parametrize(
    ("capability", "has_driver", "cause"),
    [((6, 1), True, "capability 6.1"), ((9, 0), True, "9.0"), ((8, 0), False, "driver")],
)
def test_unusable_gpu_is_skipped_with_a_warning(mock_gpus, caplog, capability, has_driver, cause):
    mock_gpus(capability, has_driver=has_driver)
    assert select_device("auto").type == "cpu"
    assert cause in caplog.text
    with pytest.raises(MultiboxError, match=cause):
        select_device("cuda")


def test_usable_devices_are_in_order_of_preference(mock_gpus):
    mock_gpus((6, 1), (8, 6), mps=True)
    assert list(map(str, list_usable_devices())) == ["cuda:1", "mps", "cpu"]
