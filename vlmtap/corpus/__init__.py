"""Corpora: recognise a path or a Dataset, and turn it into rows of one schema."""

from vlmtap.corpus.corpus import Corpus
from vlmtap.corpus.find import find_corpus
from vlmtap.corpus.settings import CorpusSettings

__all__ = ["Corpus", "CorpusSettings", "find_corpus"]
