"""Image sources, the squashfs writer, the store, recipes and builders."""
