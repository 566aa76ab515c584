"""The packages of --pip and --requirements: installed once, here, and laid over the image on every host."""
