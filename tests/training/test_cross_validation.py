from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from multibox import MultiboxError, Run
from multibox.data.loading import load_dataset
from multibox.training import cross_validation
from multibox.training.failures import add_recovery_hint
from multibox.training.options import TrainOptions


@pytest.fixture(scope="module")
def dataset(shapes):
    return load_dataset(shapes)


@pytest.fixture
def simulation(monkeypatch):
    """Replace training and prediction with a simulated clock. A model is its set of images."""
    state = SimpleNamespace(now=0.0, seconds_per_image=0.0, runs=[])

    def train_detector(dataset, samples, options):
        state.now += 60 * (options.minutes or 0)
        state.runs.append((samples, options))
        return set(samples)

    def predict_samples(detector, samples, progress):
        state.now += state.seconds_per_image * len(samples)
        return [(sample, detector) for sample in samples]

    monkeypatch.setattr(cross_validation, "_train_detector", train_detector)
    monkeypatch.setattr(cross_validation, "predict_samples", predict_samples)
    monkeypatch.setattr(cross_validation, "time", SimpleNamespace(monotonic=lambda: state.now))
    return state


def cross_validate(dataset, **options):
    return cross_validation.cross_validate(dataset, dataset.samples, TrainOptions("", **options), 0)


@pytest.mark.parametrize(("epochs", "fold_count"), [(10, 2), (80, 3), (1000, 5)])
def test_no_model_trains_on_its_held_out_images_or_the_test_split(
    dataset, simulation, epochs, fold_count
):
    results = cross_validate(dataset, epochs=epochs)
    assert [sample for sample, _ in results] == dataset.samples
    assert all(trained.isdisjoint([sample, *dataset.split("test")]) for sample, trained in results)
    assert len(simulation.runs) == fold_count
    image_count = sum(len(samples) * options.epochs for samples, options in simulation.runs)
    assert image_count == epochs * (len(dataset.samples) - len(dataset.split("test")))


@pytest.mark.parametrize("seconds_per_image", [0, 0.4])
def test_training_and_prediction_fill_the_time_limit(dataset, simulation, seconds_per_image):
    simulation.seconds_per_image = seconds_per_image
    cross_validate(dataset, minutes=1)
    assert 54 < simulation.now <= 60


def test_warns_if_prediction_exceeds_the_time_limit(dataset, simulation, caplog):
    simulation.seconds_per_image = 2
    cross_validate(dataset, minutes=1)
    assert "exceeded --minutes 1" in caplog.text


@pytest.mark.parametrize(("split", "count"), [("test", 10), ("all", 1)])
def test_rejects_a_dataset_without_images_to_train_on(dataset, split, count):
    with pytest.raises(MultiboxError, match=r"too few distinct labeled images.*--model"):
        cross_validate(replace(dataset, splits={split: dataset.samples[:count]}), epochs=1)


@pytest.mark.parametrize(
    ("error", "expected"),
    [(OSError("disk full"), MultiboxError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_failure_does_not_suggest_resuming_the_deleted_run(
    dataset, monkeypatch, caplog, error, expected
):
    def run_training(dataset, options, start_time):
        train_step = SimpleNamespace(step_count=1, recipe=None)
        with add_recovery_hint(Run(Path(options.out)), train_step):
            raise error

    monkeypatch.setattr(cross_validation, "run_training", run_training)
    with pytest.raises(expected) as raised:
        cross_validate(dataset, epochs=1)
    assert str(raised.value).endswith(str(error))
    assert "--resume" not in caplog.text + str(raised.value)
