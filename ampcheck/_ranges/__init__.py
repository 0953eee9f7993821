"""`ampcheck ranges`: where a script's values leave the range of a float format."""
