"""Controls that carry the law of a sample to the standard normal law."""
