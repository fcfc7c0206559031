"""One reader for each file format. A reader yields rows as its file spells them."""
