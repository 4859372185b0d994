"""The training input pipeline: image cache, augmentation and batching."""
