"""Games of PufferLib's Ocean, compiled as they stand against csrc/ocean (docs/ocean.md)."""
