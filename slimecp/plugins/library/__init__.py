"""The helpers that slime offers to plugins, in its signatures, on top of our own parts. site/ gives them its names."""
