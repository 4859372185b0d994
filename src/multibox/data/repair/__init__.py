"""Format-independent validation and repair of annotations against their images."""
