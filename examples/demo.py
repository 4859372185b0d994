"""End-to-end demo with no downloads: predict on a photograph, then fine-tune on synthetic data."""

import logging
from importlib.resources import files
from pathlib import Path

import multibox
from multibox.data.shapes import draw_shapes

logging.basicConfig(format="   %(message)s")
logging.getLogger("multibox").setLevel(logging.INFO)
output_directory = multibox.Run.new("demo").folder

print("1. Predict with the bundled model on a scikit-image photograph")
photo_path = Path(str(files("skimage") / "data" / "chelsea.png"))
detections = multibox.load().predict(photo_path)
for name, score, box in zip(detections.names, detections.scores, detections.boxes, strict=True):
    print(f"   {name} {score:.2f} at {box.round().tolist()}")
multibox.predict(photo_path, out=output_directory / "photo")

print("\n2. Fine-tune on synthetic shapes")
dataset_directory = draw_shapes(output_directory / "shapes", count=200)
run = multibox.train(dataset_directory, minutes=0.5, out=output_directory / "model")

print("\n3. Evaluate and predict on unseen shapes")
print(f"   test mAP50 {multibox.evaluate(dataset_directory, run).map:.3f}")
unseen_directory = draw_shapes(output_directory / "new-shapes", count=8, seed=1)
multibox.predict(unseen_directory, model=run, out=output_directory / "annotated")
print(f"\nAnnotated images: {output_directory / 'photo'}, {output_directory / 'annotated'}")
print(f"Training report: {run.report}")
