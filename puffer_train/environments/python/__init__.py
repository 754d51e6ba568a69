"""Python environments.

An adapter steps one instance of the user's environment into shared buffers. A shard steps several
adapters, checks what they wrote and counts their episodes. A host holds one process's shards, and
is reached by messages, whether it lives in a worker or in the trainer's own process. None of these
imports torch: only the collectors, which turn the buffers into rollouts, do.
"""
