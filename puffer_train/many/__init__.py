"""Many runs as one job: seeds and settings that share a GPU's launches, or a machine's cores."""
