"""Reading any loader from a saved position, with one `Reader` for each kind of loader."""
