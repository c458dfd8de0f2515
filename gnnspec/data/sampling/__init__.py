"""Mini-batch sampling of large graphs: CSR adjacency, samplers and sampled model inputs."""
