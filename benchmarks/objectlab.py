"""cleanlab's ObjectLab with its defaults. `label_errors.py` runs this in cleanlab's environment.

It reads a job from standard input, and prints each trial's label quality score of each image.
"""

import json
import sys

import numpy as np
from cleanlab.object_detection.rank import get_label_quality_scores


def group_by_class(detections, class_count):
    """Convert rows of class, x0, y0, x1, y1 and score to an (N, 5) array for each class."""
    rows, groups = np.reshape(detections, (-1, 6)), np.empty(class_count, object)
    for label in range(class_count):
        groups[label] = rows[rows[:, 0] == label, 1:]
    return groups


def main():
    job, scores = json.load(sys.stdin), []
    predictions = [group_by_class(rows, job["class_count"]) for rows in job["detections"]]
    for trial in job["trials"]:
        labels = [
            {"bboxes": np.reshape(image["bboxes"], (-1, 4)), "labels": np.int64(image["labels"])}
            for image in trial
        ]
        scores.append(get_label_quality_scores(labels, predictions, verbose=False).tolist())
    print(json.dumps(scores))


if __name__ == "__main__":
    main()
