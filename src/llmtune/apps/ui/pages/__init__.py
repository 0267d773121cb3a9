"""Each module draws one page of the app."""
