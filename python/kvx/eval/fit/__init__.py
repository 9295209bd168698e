"""kvx-eval fit: a scheme chosen layer by layer, to lose the least within a budget of bits."""
