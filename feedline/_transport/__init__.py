"""How a batch gets from a worker to the trainer: slots of shared memory, and the wire form."""
