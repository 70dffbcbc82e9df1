"""The C header of a bundle: its fixed parts, and the code that fills in the rest."""
