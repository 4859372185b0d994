"""Fine-tune a YOLO model for a fixed time, and write its detections for `multibox eval`.

    ULTRALYTICS_ENV/bin/python benchmarks/yolo_training.py JOB.json

`suite.py` writes JOB.json and runs this script in a separate environment, which has Ultralytics
and matplotlib but not multibox. The settings suit a short run: batch size 8, AdamW at 1e-3, cached
images, and no warm-up, mosaic or validation. Startup time is excluded.
"""

import json
import os
import sys
import time
from pathlib import Path

job = json.loads(Path(sys.argv[1]).read_text())
output_directory = Path(job["out"])
os.environ |= {
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "ULTRALYTICS_SAFE_LOAD": "true",
    "YOLO_CONFIG_DIR": str(output_directory),
    "OMP_NUM_THREADS": str(job["threads"]),
}

import torch  # noqa: E402
from matplotlib import font_manager  # noqa: E402
from ultralytics import YOLO, settings  # noqa: E402
from ultralytics.utils import USER_CONFIG_DIR  # noqa: E402

LEARNING_RATE = 1e-3


class WallClockSchedule:
    """Decay the learning rate and stop by elapsed time. Ultralytics schedules only by epoch."""

    start_time = None

    def before_step(self, trainer):
        if self.start_time is None:
            torch.set_num_threads(job["threads"])
            self.start_time = time.monotonic()
        for group in trainer.optimizer.param_groups:
            group["lr"] = LEARNING_RATE * max(0.01, 1 - self.get_progress())

    def after_step(self, trainer):
        if self.get_progress() >= 1:
            raise TimeoutError

    def get_progress(self):
        return (time.monotonic() - self.start_time) / (60 * job["minutes"])


def train_model():
    model, schedule = YOLO(job["weights"]), WallClockSchedule()
    model.add_callback("on_train_batch_start", schedule.before_step)
    model.add_callback("on_train_batch_end", schedule.after_step)
    try:
        model.train(
            data=job["data"],
            imgsz=job["side"],
            epochs=10_000,
            batch=8,
            nbs=8,
            optimizer="AdamW",
            lr0=LEARNING_RATE,
            warmup_epochs=0,
            mosaic=0.0,
            cache="ram",
            val=False,
            save=False,
            plots=False,
            amp=False,
            device="cpu",
            seed=job["seed"],
            project=str(output_directory),
        )
    except TimeoutError:
        model.model = model.trainer.ema.ema
    return model


def write_detections(model):
    with (output_directory / "detections.jsonl").open("w") as file:
        for path in job["images"]:
            (result,) = model.predict(path, imgsz=job["side"], conf=0.001, verbose=False)
            height, width = result.orig_shape
            detections = [
                {"label": job["classes"][int(label)], "score": score, "box": box}
                for *box, score, label in result.boxes.data.tolist()
                if box[0] <= box[2] and box[1] <= box[3]  # YOLO26 can predict negative sides
            ]
            record = {"image": path, "width": width, "height": height, "detections": detections}
            print(json.dumps(record), file=file)


settings.update(sync=False)
# Provide a font, because Ultralytics downloads one if it is missing.
(USER_CONFIG_DIR / "Arial.ttf").write_bytes(Path(font_manager.findfont("DejaVu Sans")).read_bytes())
write_detections(train_model())
