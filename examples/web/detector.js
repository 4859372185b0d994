// Runs an ONNX file from `multibox export --nms`, as its sidecar JSON specifies.

import { InferenceSession, Tensor } from "onnxruntime-web";

export async function loadDetector(url) {
  const response = await fetch(`${url}.json`);
  if (!response.ok) throw new Error(`${url}.json: HTTP status ${response.status}`);
  const { classes, preprocessing, layout, nms } = await response.json();
  if (layout !== "native" || !nms.in_graph) throw new Error(`${url}: export it with --nms`);
  const session = await InferenceSession.create(url);

  /** Return `{ label, score, box: [x0, y0, x1, y1] }` in image pixels, by descending score. */
  async function detect(image) {
    const imageSize = [image.width, image.height];
    const size = chooseInputSize(imageSize, preprocessing);
    const resizedSize = fitSize(imageSize, size, preprocessing);
    const pixels = createInput(image, resizedSize, size, preprocessing);
    const outputs = await session.run({ pixels });
    const toImagePixels = (value, index) =>
      Math.min(value / resizedSize[index % 2], 1) * imageSize[index % 2];
    return Array.from({ length: Number(outputs.num_detections.data[0]) }, (_, row) => ({
      label: classes[outputs.detection_classes.data[row]],
      score: outputs.detection_scores.data[row],
      box: Array.from(outputs.detection_boxes.data.subarray(4 * row, 4 * row + 4), toImagePixels),
    }));
  }

  return { detect };
}

/** Return the input size with the most image pixels, and then the least padding. */
function chooseInputSize(imageSize, preprocessing) {
  const getArea = ([width, height]) => width * height;
  const getImageArea = (size) => getArea(fitSize(imageSize, size, preprocessing));
  const compare = (a, b) => getImageArea(b) - getImageArea(a) || getArea(a) - getArea(b);
  return preprocessing.sizes.toSorted(compare)[0];
}

/** Return the size of the image inside an input of `size`. */
function fitSize(imageSize, size, { resize, max_stretch: maxStretch }) {
  const ratios = imageSize.map((side, axis) => size[axis] / side);
  const scale = Math.min(...ratios);
  if (resize === "stretch" || Math.max(...ratios) <= maxStretch * scale) return size;
  return imageSize.map((side) => Math.max(1, Math.round(side * scale)));
}

/** Return the (1, H, W, 3) RGB tensor, padded at the right and bottom. */
function createInput(image, [width, height], size, { pad_value: padValue, antialias }) {
  const canvasSize = antialias ? [width, height] : [image.width, image.height];
  const context = new OffscreenCanvas(...canvasSize).getContext("2d");
  context.imageSmoothingQuality = "medium";
  context.drawImage(image, 0, 0, ...canvasSize);
  let pixels = context.getImageData(0, 0, ...canvasSize);
  // Bilinear sampling skips pixels from a factor of 3, so halve such a side first.
  while (pixels.width >= 3 * width || pixels.height >= 3 * height) {
    const steps = [pixels.width >= 3 * width ? 2 : 1, pixels.height >= 3 * height ? 2 : 1];
    pixels = resizeBilinear(pixels, ...steps);
  }
  const { data } = resizeBilinear(pixels, pixels.width / width, pixels.height / height);
  const rgb = new Uint8Array(3 * size[0] * size[1]).fill(padValue);
  for (let y = 0; y < height; y++) {
    const row = data.subarray(4 * y * width, 4 * (y + 1) * width);
    rgb.set(row.filter((_, index) => index % 4 < 3), 3 * y * size[0]);
  }
  return new Tensor("uint8", rgb, [1, size[1], size[0], 3]);
}

/**
 * Sample every `stepX` and `stepY` pixels with OpenCV's 11-bit weights, as multibox does.
 * A canvas's own filter varies by browser, and moves boxes by several pixels.
 */
function resizeBilinear({ data, width, height }, stepX, stepY) {
  const getSamples = (length, step) => {
    const count = length / step; // OpenCV rounds a half to the even integer
    return Array.from({ length: Math.round(count) - (count % 2 === 0.5) }, (_, index) => {
      const position = Math.min(Math.max((index + 0.5) * step - 0.5, 0), length - 1);
      return [Math.floor(position), Math.ceil(position), Math.round(2048 * (position % 1))];
    });
  };
  const [columns, rows] = [getSamples(width, stepX), getSamples(height, stepY)];
  const output = new ImageData(columns.length, rows.length);
  let index = 0;
  for (const [top, bottom, weightY] of rows) {
    for (const [left, right, weightX] of columns) {
      for (let channel = 0; channel < 4; channel++) {
        const sampleRow = (y) =>
          (data[4 * (y * width + left) + channel] * (2048 - weightX) +
            data[4 * (y * width + right) + channel] * weightX) >> 4;
        const upper = (sampleRow(top) * (2048 - weightY)) >> 16;
        output.data[index++] = (upper + ((sampleRow(bottom) * weightY) >> 16) + 2) >> 2;
      }
    }
  }
  return output;
}
