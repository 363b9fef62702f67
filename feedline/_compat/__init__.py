"""What the drop-ins for torch and Paddle share. A "stock" loader is the framework's own."""
