"""Trax's older interface to training."""
