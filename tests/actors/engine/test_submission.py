"""A prepared request waits for those that are on their way, but never for long."""

import asyncio

from vlmtap.actors.engine import submission


def submitted_after_each_arrival(count, stragglers=0, size=1):
    """Prepares `count` requests one by one. Returns who has been submitted after each, and at the end."""

    async def scenario():
        groups, submitted, seen = submission.SubmissionGroups(), [], []
        prepared = [asyncio.Event() for _ in range(count + stragglers)]

        async def request(number):
            with groups.expecting():
                await prepared[number].wait()
            await groups.join(size)
            submitted.append(number)

        tasks = [asyncio.create_task(request(number)) for number in range(len(prepared))]
        await asyncio.sleep(0)
        for event in prepared[:count]:
            event.set()
            for _ in range(4):
                await asyncio.sleep(0)
            seen.append(len(submitted))
        await asyncio.wait_for(asyncio.gather(*tasks[:count]), 30)
        return seen, submitted

    return asyncio.run(scenario())


def test_requests_enter_in_full_groups_and_in_order_and_the_last_waits_for_none(monkeypatch):
    monkeypatch.setattr(submission, "_GROUP_SIZE", 3)
    monkeypatch.setattr(submission, "_LONGEST_WAIT_S", 1000)
    assert submitted_after_each_arrival(1) == ([1], [0])
    assert submitted_after_each_arrival(8) == ([0, 0, 3, 3, 3, 6, 6, 8], list(range(8)))
    assert submitted_after_each_arrival(5, size=submission._GROUP_BYTES // 2)[0] == [0, 2, 2, 4, 5]


def test_a_request_that_is_never_prepared_holds_up_no_other():
    assert submitted_after_each_arrival(2, stragglers=1)[1] == [0, 1]
