"""Reading bytes from files, object stores and URLs. Corpora and stores are both built on it."""
