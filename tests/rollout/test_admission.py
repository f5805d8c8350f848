import asyncio

from hypothesis import given
from hypothesis import strategies as st

from longtrail.rollout.admission import Admission, projected_peak


@given(st.lists(st.integers(0, 40), min_size=1, max_size=12), st.integers(1, 30))
def test_the_projected_peak_is_what_growing_token_by_token_gives(lengths, final):
    past = sum(length for length in lengths if length >= final)
    held = [sum(n + grown for n in lengths if n < final and n + grown <= final) for grown in range(final + 1)]
    assert projected_peak(lengths, final) == past + max(held)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=3), st.integers(1, 12), st.integers(1, 30))
def test_all_start_in_order_and_no_cache_overflows_unless_by_one_alone(caches, concurrency, count):
    admission, started, held = Admission(concurrency, caches, 10), [], {}

    async def episode(number):
        async with admission.place() as place:
            assert place not in held and place < concurrency
            started.append(number)
            for tokens in range(1, 11):
                held[place] = tokens
                admission.grew(place, tokens)
                beside = [n for other, n in held.items() if (other - place) % len(caches) == 0]
                assert len(beside) == 1 or sum(beside) <= caches[place % len(caches)] + len(beside)
                await asyncio.sleep(0)
            del held[place]

    async def run():
        await asyncio.wait_for(asyncio.gather(*map(episode, range(count))), 10)

    asyncio.run(run())
    assert started == list(range(count))


async def test_a_cancelled_episode_frees_its_place_and_its_turn():
    admission = Admission(4, [10], 10)

    async def hold():
        async with admission.place():
            await asyncio.Event().wait()

    running, waiting = asyncio.create_task(hold()), asyncio.create_task(hold())
    await asyncio.sleep(0.01)
    waiting.cancel()
    running.cancel()
    async with asyncio.timeout(5), admission.place() as place:
        assert place == 1
