"""The report of `audit --out`: each suspected label error beside its suggested correction."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from multibox.auditing.findings import Audit, AuditFinding
from multibox.boxes.ops import box_intersection
from multibox.data.dataset import Sample
from multibox.images.bit_depth import DeepPixels
from multibox.images.decode import fit_intensity_range
from multibox.reports.gallery import BoxOverlay, GalleryItem, make_thumbnail
from multibox.reports.page import write_page
from multibox.utils.parallel import map_ordered
from multibox.utils.system import get_cpu_count

MAX_FINDINGS = 100  # each adds two thumbnails, about 50 kB

# CSS colors.
_ANNOTATED, _SUGGESTED, _CONTEXT = "var(--ground-truth)", "var(--detection)", "#fffc"


class Comparison(NamedTuple):
    finding: AuditFinding
    annotated: GalleryItem
    suggested: GalleryItem


def write_audit_report(
    path: Path, audit: Audit, samples: Sequence[Sample], classes: Sequence[str], *, title: str
) -> None:
    """Write the report of the first `MAX_FINDINGS` of `audit`, which are errors in `samples`."""
    by_path = {sample.path: sample for sample in samples}
    compare = partial(_make_comparison, classes=classes, deep_pixels=fit_intensity_range(samples))
    comparisons = map_ordered(
        lambda finding: compare(finding, by_path[finding.image]),
        audit.findings[:MAX_FINDINGS],
        get_cpu_count(),
    )
    legend = [(_ANNOTATED, "as labeled"), (_SUGGESTED, "as suggested"), (_CONTEXT, "other labels")]
    write_page(path, "audit", title=title, audit=audit, comparisons=[*comparisons], legend=legend)


def _make_comparison(
    finding: AuditFinding, sample: Sample, classes: Sequence[str], deep_pixels: DeepPixels
) -> Comparison:
    """Show one region twice: with the current annotation, and with the suggested one."""
    suggested = BoxOverlay(np.array(finding.suggested_box), _SUGGESTED, finding.suggested_label)
    annotated = []
    if finding.label is not None:
        annotated.append(BoxOverlay(np.array(finding.box), _ANNOTATED, finding.label))
    if finding.kind == "duplicate":
        annotated.append(suggested._replace(color=_ANNOTATED))
    boxes = np.stack([overlay.box for overlay in (*annotated, suggested)])
    focus_box = np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])
    thumbnail = make_thumbnail(sample.path, deep_pixels, focus_box)

    is_context = (sample.boxes[:, None] != boxes).any(2).all(1)
    if thumbnail:
        x, y, width, height = thumbnail.view_box
        is_context &= box_intersection(sample.boxes, np.array([x, y, x + width, y + height])) > 0
    context = [
        BoxOverlay(box, _CONTEXT, classes[label], dashed=True)
        for box, label in zip(sample.boxes[is_context], sample.labels[is_context], strict=True)
    ]
    return Comparison(
        finding,
        GalleryItem(thumbnail, [*context, *annotated], sample.path.name, ()),
        GalleryItem(thumbnail, [*context, suggested], sample.path.name, ()),
    )
