"""What makes long sequences fit: tiling, and activation offloading."""
