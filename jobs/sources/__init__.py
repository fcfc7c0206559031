"""Corpora: recognise a path or a Dataset, and turn it into rows of one schema."""

from vlmtap.jobs.sources.corpus import Corpus
from vlmtap.jobs.sources.find import find_corpus
from vlmtap.jobs.sources.settings import CorpusSettings

__all__ = ["Corpus", "CorpusSettings", "find_corpus"]
