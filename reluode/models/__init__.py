"""Models: a control or a network, together with the readout of its final states."""
