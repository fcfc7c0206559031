"""A service whose features say which row and token they belong to."""

from collections import Counter

import torch

from tests.deployments.fakes import CATALOG, FakeBackend
from vlmtap.errors import BadRequestError
from vlmtap.types.record import Record

TAP = "h=layer.1:all"


def corpus(counts):
    """Row N has the id N and `counts[N]` tokens. A negative count makes it fail."""
    return [{"id": str(n), "prompt": str(count), "label": "ab"[n % 2]} for n, count in enumerate(counts)]


def expected_tokens(counts):
    return Counter((str(n), position) for n, count in enumerate(counts) for position in range(count))


def features_of(row_id, count):
    """Column 0 is the row's number, and column 1 is the token's. Both are exact in bfloat16 below 256."""
    rows = torch.randn(count, 8, generator=torch.Generator().manual_seed(int(row_id)))
    rows[:, 0], rows[:, 1] = int(row_id), torch.arange(count)
    return rows.bfloat16()


def tokens_of(batches):
    """The id and position of each row, after checking that its features are its own."""
    tokens = []
    for batch in batches:
        labels = list(zip(batch["ids"], batch["positions"].tolist(), strict=True))
        assert batch["features"][:, :2].tolist() == [[int(row_id), position] for row_id, position in labels]
        assert batch["is_image"].tolist() == [position > 0 for _, position in labels]
        tokens += labels
    return tokens


def counting_record(request):
    count = int(request.prompt[-1].content[-1])
    if count < 0:
        raise BadRequestError("the image is damaged")
    record = Record(request.id, {}, {}, {}, {}, [1] * count, [], "")
    rows, positions = features_of(request.id, count), torch.arange(count, dtype=torch.int32)
    for column in (bound.column for bound in CATALOG.bind(request.taps)):
        record.columns[column.name] = column
        if column.one_row:
            record.features[column.name] = rows[-1].float() if count else None
        else:
            record.features[column.name], record.positions[column.name] = rows, positions
            record.patches[column.name] = (positions.sign() - 1)[:, None].repeat(1, 4)
    return record


class CountingBackend(FakeBackend):
    """The prompt is the number of tokens. `before` may raise an error for a request."""

    def __init__(self, before=lambda request: None):
        super().__init__()
        self.before = before

    async def extract(self, request, limits):
        self.requests.append(request)
        self.before(request)
        return counting_record(request)
