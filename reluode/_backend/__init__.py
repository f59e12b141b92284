"""Everything that is specific to XLA, to a kind of processor or to a set of devices."""
