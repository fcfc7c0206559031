"""Corpora: recognise a path or a table of rows, and turn it into rows of one schema."""

from vlmtap.corpus.corpus import Corpus
from vlmtap.corpus.detect.find import CorpusSource, find_corpus
from vlmtap.corpus.settings import CorpusSettings

__all__ = ["Corpus", "CorpusSettings", "CorpusSource", "find_corpus"]
