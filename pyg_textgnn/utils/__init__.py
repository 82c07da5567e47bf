"""Small modules that several packages use, each named for its subject."""
