"""Reads a job's input: detects the format of a path or a table, and converts its rows to one schema.

`detect/` finds the files, `readers/` parses them, `columns/` decides what each column means, and `rows/`
converts the result to `schema.ROW_SCHEMA`.
"""

from vlmtap.corpus.corpus import Corpus
from vlmtap.corpus.detect.find import CorpusSource, find_corpus
from vlmtap.corpus.settings import CorpusSettings

__all__ = ["Corpus", "CorpusSettings", "CorpusSource", "find_corpus"]
