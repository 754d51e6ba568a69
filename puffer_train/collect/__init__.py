"""Fills a rollout, by playing an environment with an engine."""
