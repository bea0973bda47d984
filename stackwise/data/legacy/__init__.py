"""Trax's older ways to get data: TensorFlow Datasets, `batcher`, counters and made-up tasks."""
