"""One numerical core, two backends: NumPy for concrete data on a CPU, and JAX for the rest."""
