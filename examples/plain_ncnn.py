"""Run a `.param` export without multibox, using NCNN and OpenCV.

python examples/plain_ncnn.py model.param photo.jpg
"""

import sys
from pathlib import Path

import cv2
import ncnn
import numpy as np
from export_helpers import preprocess_image, read_sidecar, select_detections

model_path, image_path = sys.argv[1:]
sidecar = read_sidecar(model_path)
net = ncnn.Net()
net.load_param(model_path)
net.load_model(str(Path(model_path).with_suffix(".bin")))

pixels, box_scale = preprocess_image(cv2.imread(image_path, cv2.IMREAD_COLOR_RGB), sidecar)
with net.create_extractor() as extractor:
    input_mat = ncnn.Mat.from_pixels(pixels, ncnn.Mat.PixelType.PIXEL_RGB, *pixels.shape[1::-1])
    extractor.input("pixels", input_mat)
    boxes, scores = (np.array(extractor.extract(name)[1]) for name in ("boxes", "scores"))
for name, score, box in select_detections(boxes, scores, sidecar):
    print(name, score, *box * box_scale)
