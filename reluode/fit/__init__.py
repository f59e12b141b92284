"""Controls of neurons that are fitted to data, each by a method of its own."""
