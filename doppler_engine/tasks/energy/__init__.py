"""task=energy: L2 relaxation, the Quintel board solver and the energy row head."""
