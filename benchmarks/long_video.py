"""Measure memory while predicting on a long video, with tracking, annotated output and CSV.

    python benchmarks/long_video.py VIDEO [--minutes 60] [--stride 1]

VIDEO is looped, with its audio and without re-encoding, to reach the requested duration.
"""

from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import av
import cyclopts
from helpers.timing import get_peak_memory_gb

import multibox


def loop_video(video: Path, seconds: float, looped_path: Path):
    with av.open(looped_path, "w") as output:
        streams = None
        for repetition in count():
            with av.open(video) as source:
                duration = source.duration / av.time_base + 0.1
                if repetition * duration >= seconds:
                    return
                streams = streams or [output.add_stream_from_template(s) for s in source.streams]
                for packet in source.demux():
                    if packet.size:
                        offset = round(repetition * duration / packet.time_base)
                        packet.pts, packet.dts = packet.pts + offset, packet.dts + offset
                        packet.stream = streams[packet.stream.index]
                        output.mux(packet)


def main(video: Path, *, minutes: float = 60, stride: int = 1, model: Path | None = None):
    memory_by_decile = {}

    def record_memory(result):
        memory_by_decile[1 + int(result.time / (6 * minutes))] = get_peak_memory_gb()

    with TemporaryDirectory() as work_directory:
        loop_video(video, 60 * minutes, looped_path := Path(work_directory, "looped.mp4"))
        outputs = {"out": f"{work_directory}/out", "csv": f"{work_directory}/table.csv"}
        print(
            multibox.predict(
                looped_path,
                model=model,
                stride=stride,
                track=True,
                on_result=record_memory,
                **outputs,
            )
        )
    print(
        "Peak memory after each 10% of the video, in GB:",
        *(f"{gb:.3f}" for gb in memory_by_decile.values()),
    )


if __name__ == "__main__":
    cyclopts.run(main)
