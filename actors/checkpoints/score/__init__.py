"""Recognises rerankers, reward models and classifiers, and reads how their authors compute a score."""
