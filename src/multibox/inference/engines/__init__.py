"""Inference engines: one class per runtime, each mapping pixels to boxes and scores."""
