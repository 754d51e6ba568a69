"""Scoring, watching and exporting a trained policy."""
