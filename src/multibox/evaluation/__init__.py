"""Detection metrics (Pascal VOC and COCO), threshold selection and error analysis."""
