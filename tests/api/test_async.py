"""agenerate and astream."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import answer_of, scheduler_of

import headlong
from headlong import HeadlongError

PROMPTS = [f"the cat {number}" for number in range(40)]
ENDLESS = {"max_new_tokens": 10**5, "min_new_tokens": 10**5, "draft": "none"}


def engines():
    return {
        one for one in threading.enumerate() if one.name == "headlong-engine" and not one.daemon
    }


def test_concurrent_answers_share_passes_and_equal_those_alone(llama):
    options = {"max_new_tokens": 60, "min_new_tokens": 60, "draft": "none"}
    expected = [answer_of(llama.generate(prompt, **options)) for prompt in PROMPTS]
    scheduler, sizes = scheduler_of(llama), []
    run = scheduler._run
    scheduler._run = lambda batch: (sizes.append(len(batch)), run(batch))

    async def scene():
        return await asyncio.gather(*(llama.agenerate(prompt, **options) for prompt in PROMPTS))

    with ThreadPoolExecutor(3) as pool:
        loops = [pool.submit(asyncio.run, scene()) for _ in range(2)]
        blocking = pool.submit(llama.generate_batch, PROMPTS, **options)
        for future in (*loops, blocking):
            assert [*map(answer_of, future.result(60))] == expected
    assert max(sizes) > 32


def test_a_stream_adds_up_and_errors_reach_the_caller(llama):
    async def scene():
        chunks = [chunk async for chunk in llama.astream("the", max_new_tokens=9)]
        assert "".join(chunk.text for chunk in chunks) == chunks[-1].result.text
        with pytest.raises(HeadlongError, match="Unknown option"):
            await llama.agenerate("the", nonsense=1)
        with pytest.raises(HeadlongError, match="ban every token"):
            await llama.agenerate("the", suppress_tokens=list(range(331)))
        return chunks[-1].result

    assert answer_of(asyncio.run(scene())) == answer_of(llama.generate("the", max_new_tokens=9))


@pytest.mark.parametrize("way", ["cancel", "close", "drop", "end of the loop"])
def test_leaving_frees_the_work(checkpoint, way):
    model = headlong.load(checkpoint(), context_length=200_000, reuse_prefixes=False)
    scheduler = scheduler_of(model)

    async def scene():
        if way == "cancel":
            task = asyncio.create_task(model.agenerate("the", **ENDLESS))
            while not scheduler.slots.in_use:
                await asyncio.sleep(0.001)
            task.cancel()
        else:
            stream = model.astream("the", **ENDLESS)
            await anext(stream)
            if way == "end of the loop":
                return stream
            await stream.aclose() if way == "close" else None
            del stream
        async with asyncio.timeout(10):
            while scheduler.running:
                await asyncio.sleep(0.001)
        return None

    asyncio.run(scene())
    for thread in engines():
        thread.join(10)
    assert (scheduler.slots.in_use, engines()) == (0, set())


def test_a_guide_that_awaits_its_own_model_is_refused(llama):
    class Asking(headlong.Guide):
        def adjust(self, logits, context):
            asyncio.run(asyncio.wait_for(llama.agenerate("the"), 10))
            return logits

    with pytest.raises(HeadlongError, match="cannot use the model that it works for"):
        llama.generate("the", guides=Asking())
