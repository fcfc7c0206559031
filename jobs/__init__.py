"""Ray Data: corpus sources, resume and the extraction job."""
