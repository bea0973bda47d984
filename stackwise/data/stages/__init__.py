"""Stages: functions from one stream of examples to another."""
