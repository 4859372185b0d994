"""Assignment of images to splits, and prevention of leakage between splits."""
