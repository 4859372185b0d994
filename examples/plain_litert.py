"""Run a `.tflite` export without multibox, using LiteRT and OpenCV.

python examples/plain_litert.py model.tflite photo.jpg
"""

import sys

import cv2
from ai_edge_litert.interpreter import Interpreter
from export_helpers import preprocess_image, read_sidecar, select_detections

model_path, image_path = sys.argv[1:]
sidecar = read_sidecar(model_path)
run_model = Interpreter(model_path).get_signature_runner()

pixels, box_scale = preprocess_image(cv2.imread(image_path, cv2.IMREAD_COLOR_RGB), sidecar)
outputs = run_model(pixels=pixels[None])
for name, score, box in select_detections(outputs["boxes"][0], outputs["scores"][0], sidecar):
    print(name, score, *box * box_scale)
