"""Run lowered steps on this system or inside an image, as root where they need it, and prove the result."""
