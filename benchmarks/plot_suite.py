"""Plot the test scores that `suite.py` recorded for one dataset against training time.

    python benchmarks/plot_suite.py runs/suite.jsonl construction-safety minutes.svg

Runs with the same trainer and duration are averaged.
"""

import json
from pathlib import Path
from statistics import mean

from cyclopts import run
from matplotlib import pyplot

METRIC_TITLES = {"ap50": "Test mAP50", "ap": "Test mAP50-95"}


def main(record: Path, dataset_name: str, out: Path):
    rows = map(json.loads, record.read_text().splitlines())
    rows = [row for row in rows if (row["dataset"], row["split"]) == (dataset_name, "test")]
    rows = [row for row in rows if row["train_images"] is None]
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": dataset_name}
    figure, panels = pyplot.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
    for axes, (metric, title) in zip(panels, METRIC_TITLES.items(), strict=True):
        for trainer in dict.fromkeys(row["trainer"] for row in rows):
            trainer_rows = [row for row in rows if row["trainer"] == trainer]
            durations = sorted({row["minutes"] for row in trainer_rows})
            scores = [
                mean(row[metric] for row in trainer_rows if row["minutes"] == minutes)
                for minutes in durations
            ]
            axes.plot(durations, scores, marker="o", label=trainer)
        ticks = sorted({row["minutes"] for row in rows})
        axes.set(xscale="log", xlabel="Minutes of training", title=title)
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.3)
    panels[0].legend(frameon=False)
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    run(main)
