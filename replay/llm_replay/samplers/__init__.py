"""How a buffer chooses rows."""
