// Detect objects in C++, with OpenCV's DNN module.
//
//   multibox export MODEL --out model.onnx --layout yolo
//   cmake -S examples/opencv -B build/opencv && cmake --build build/opencv
//   build/opencv/detect model.onnx photo.jpg

#include <algorithm>
#include <iostream>
#include <opencv2/dnn.hpp>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#include <stdexcept>
#include <string>
#include <vector>

struct Detection {
  cv::Rect2d box;  // in input pixels
  float score;
  int label;
};

// Return the size of the image inside the network's input.
cv::Size fitSize(cv::Size image, cv::Size input, const cv::FileNode& config) {
  const auto [scale, maxScale] =
      std::minmax({1.0 * input.width / image.width, 1.0 * input.height / image.height});
  if (config["resize"].string() == "stretch" || maxScale <= config["max_stretch"].real() * scale) {
    return input;
  }
  return {std::max(1, cvRound(image.width * scale)), std::max(1, cvRound(image.height * scale))};
}

// Return the (1, 3, H, W) RGB tensor from 0 to 1, padded at the right and bottom.
cv::Mat createInput(cv::Mat image, cv::Size resized, cv::Size input, const cv::FileNode& config) {
  // Bilinear sampling skips pixels from a factor of 3, so halve such a side first.
  while (image.cols >= 3 * resized.width || image.rows >= 3 * resized.height) {
    cv::resize(image, image, {}, image.cols >= 3 * resized.width ? 0.5 : 1,
               image.rows >= 3 * resized.height ? 0.5 : 1);
  }
  cv::Mat pixels(input, CV_8UC3, cv::Scalar::all(config["pad_value"].real()));
  const int interpolation = int(config["antialias"]) ? cv::INTER_AREA : cv::INTER_LINEAR;
  cv::resize(image, pixels(cv::Rect({}, resized)), resized, 0, 0, interpolation);
  return cv::dnn::blobFromImage(pixels, 1.0 / 255, {}, {}, /*swapRB=*/true);
}

// Apply the class thresholds and NMS to the (4 + classes, columns) `output`.
std::vector<Detection> selectDetections(const cv::Mat_<float>& output,
                                        const cv::FileStorage& sidecar) {
  std::vector<Detection> candidates, kept;
  for (int label = 0; label < output.rows - 4; ++label) {
    const double threshold = sidecar["thresholds"][label];
    for (int column = 0; column < output.cols; ++column) {
      if (const float score = output(4 + label, column); score > threshold) {
        const cv::Point2d center(output(0, column), output(1, column));
        const cv::Point2d size(output(2, column), output(3, column));
        candidates.push_back({{center - size / 2, center + size / 2}, score, label});
      }
    }
  }
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const auto& a, const auto& b) { return a.score > b.score; });
  std::vector<int> groups;  // a box suppresses only those of the classes in its group
  sidecar["nms"]["class_groups"] >> groups;
  const double maxIou = sidecar["nms"]["iou"];
  for (const Detection& candidate : candidates) {
    const auto suppresses = [&](const Detection& other) {
      const double iou = 1 - cv::jaccardDistance(candidate.box, other.box);
      return groups[other.label] == groups[candidate.label] && iou > maxIou;
    };
    if (std::none_of(kept.begin(), kept.end(), suppresses)) kept.push_back(candidate);
  }
  return kept;
}

int main(int argc, char** argv) try {
  if (argc != 3) throw std::runtime_error("usage: detect MODEL.onnx IMAGE");
  const std::string modelPath = argv[1], imagePath = argv[2];
  const cv::FileStorage sidecar(modelPath + ".json", cv::FileStorage::READ);
  if (!sidecar.isOpened() || sidecar["layout"].string() != "yolo") {
    throw std::runtime_error(modelPath + ".json: expected the sidecar of a --layout yolo export");
  }
  const cv::Mat image = cv::imread(imagePath);
  if (image.empty()) throw std::runtime_error(imagePath + ": cannot read the image");

  const cv::FileNode config = sidecar["preprocessing"];
  const cv::Size input{config["size"][0], config["size"][1]};
  const cv::Size resized = fitSize(image.size(), input, config);
  cv::dnn::Net net = cv::dnn::readNetFromONNX(modelPath);
  net.setInput(createInput(image, resized, input, config));
  const cv::Mat output = net.forward();

  const double xScale = 1.0 * image.cols / resized.width, yScale = 1.0 * image.rows / resized.height;
  for (const auto& detection : selectDetections(output.reshape(1, output.size[1]), sidecar)) {
    const cv::Rect2d box = detection.box & cv::Rect2d({}, cv::Size2d(resized));
    if (box.empty()) continue;  // in the padding
    std::cout << sidecar["classes"][detection.label].string() << ' ' << detection.score << ' '
              << box.x * xScale << ' ' << box.y * yScale << ' ' << box.br().x * xScale << ' '
              << box.br().y * yScale << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
