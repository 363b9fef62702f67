"""What the torch and Paddle facades share: the ways in which both stock loaders behave alike."""
