"""Seeds, random generators and permutations."""
